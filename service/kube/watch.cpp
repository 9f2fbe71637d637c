#include "kube/watch.h"

#include "base/log.h"

namespace lockstep::kube {

Watch::Watch(ApiServer& api, std::string query, Handler handler)
    : api_(api), query_(std::move(query)), handler_(std::move(handler)), client_(api.endpoint()) {
  relist();
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Watch::dispatchObject(const Json& object, bool isDeleted) {
  const std::string uid = getString(object, "/metadata/uid");
  failedEvents_.erase(uid);
  try {
    handler_(object, isDeleted);
  } catch (const std::exception& error) {
    failedEvents_.try_emplace(uid, object, isDeleted);
    // One malformed object must not block the others.
    logLine("lockstep: cannot handle {}/{}, and will retry: {}",
            getString(object, "/metadata/namespace"), getString(object, "/metadata/name"),
            error.what());
  }
  if (isDeleted) {
    knownObjects_.erase(uid);
    return;
  }
  Json& metadata = knownObjects_[uid]["metadata"];
  for (const char* key : {"uid", "namespace", "name", "labels"}) {
    metadata[key] = object["metadata"].value(key, Json());
  }
}

void Watch::relist() {
  std::map<std::string, Json> absent = knownObjects_;
  std::vector<Json> present;
  const std::string version =
      api_.list(ApiServer::readServiceAccountToken(), query_, [&](Json& object) {
        absent.erase(getString(object, "/metadata/uid"));
        present.push_back(std::move(object));
      });
  for (const auto& [uid, object] : absent) dispatchObject(object, /*isDeleted=*/true);
  for (const Json& object : present) dispatchObject(object, /*isDeleted=*/false);
  resourceVersion_ = version;
}

void Watch::handleWatchEvent(const Json& event) {
  const std::string type = getString(event, "/type");
  // An ERROR event usually means that the resourceVersion has expired. The server then ends the
  // stream.
  resourceVersion_ = type == "ERROR" ? "" : getString(event, "/object/metadata/resourceVersion");
  if (type != "BOOKMARK" && !resourceVersion_.empty()) {
    dispatchObject(event["object"], type == "DELETED");
  }
}

void Watch::streamEvents() {
  std::string buffer;
  const auto read = [&](std::string_view chunk) {
    buffer += chunk;
    for (size_t end = 0; (end = buffer.find('\n')) != std::string::npos; buffer.erase(0, end + 1)) {
      handleWatchEvent(Json::parse(buffer.substr(0, end), nullptr, /*allow_exceptions=*/false));
    }
  };
  client_.setBearerToken(ApiServer::readServiceAccountToken());
  // The server ends the watch after 25 s, so 30 s without data means that the connection is dead.
  const std::optional<http::Response> response = client_.send(
      "GET",
      query_ +
          "watch=1&allowWatchBookmarks=true&timeoutSeconds=25&resourceVersion=" + resourceVersion_,
      "", 30s, read);
  if (!response) throw std::runtime_error(client_.lastError());
  if (response->status == 410) resourceVersion_.clear();
  if (response->status != 200) throw std::runtime_error(response->body);
}

void Watch::run(const std::stop_token& stop) {
  const std::stop_callback interrupt(stop, [this] { client_.interrupt(); });
  while (!stop.stop_requested()) {
    try {
      if (resourceVersion_.empty()) relist();
      streamEvents();
      for (const auto& [uid, event] : std::exchange(failedEvents_, {})) {
        dispatchObject(event.first, event.second);
      }
    } catch (const std::exception& error) {
      if (stop.stop_requested()) return;
      logLine("lockstep: the watch on {} failed: {}", query_, error.what());
      std::this_thread::sleep_for(1s);
    }
  }
}

}  // namespace lockstep::kube
