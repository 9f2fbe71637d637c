#include "kube/api_server.h"

#include <algorithm>

#include "base/error.h"
#include "base/process.h"
#include "protocol/json.h"

namespace lockstep::kube {
namespace {

constexpr std::string_view kServiceAccountDirectory =
    "/var/run/secrets/kubernetes.io/serviceaccount/";
constexpr Duration kCallTimeout = 8s;

std::string getServiceAccountPath(const char* name) {
  return std::string(kServiceAccountDirectory) + name;
}

bool hasOnlyAllowedCharacters(const std::string& value, std::string_view punctuation) {
  return !value.empty() && std::ranges::all_of(value, [&](unsigned char character) {
    return std::isalnum(character) != 0 || punctuation.contains(static_cast<char>(character));
  });
}

const std::string& validateResourceName(const std::string& name) {
  if (!hasOnlyAllowedCharacters(name, "-.") || name.size() > 253 || name.starts_with('.')) {
    throw InputError("invalid name '{:.253}': expected at most 253 letters, digits, '-' and '.'",
                     name);
  }
  return name;
}

const char* getContentType(const std::string& method, const Json& body) {
  if (method != "PATCH") return "application/json";
  return body.is_array() ? "application/json-patch+json" : "application/merge-patch+json";
}

}  // namespace

std::string ResourceType::getCollectionPath(const std::string& namespaceName) const {
  return fmt::format("{}/namespaces/{}/{}", group, validateResourceName(namespaceName), plural);
}

std::string ResourceType::getObjectPath(const std::string& namespaceName,
                                        const std::string& name) const {
  return getCollectionPath(namespaceName) + "/" + validateResourceName(name);
}

const Json& getField(const Json& object, const char* pointer) {
  static const Json kNull;
  const Json::json_pointer parsedPointer(pointer);
  return object.contains(parsedPointer) ? object[parsedPointer] : kNull;
}

std::string getString(const Json& object, const char* pointer) {
  const Json& value = getField(object, pointer);
  return value.is_string() ? value.get<std::string>() : std::string();
}

ApiServer::ApiServer()
    : endpoint_{http::Url(fmt::format("https://{}:{}", requireEnv("KUBERNETES_SERVICE_HOST"),
                                      requireEnv("KUBERNETES_SERVICE_PORT"))),
                "", getServiceAccountPath("ca.crt")},
      serviceNamespace_(readText(getServiceAccountPath("namespace"), 256)) {}

std::string ApiServer::readServiceAccountToken() {
  return readText(getServiceAccountPath("token"), 1 << 16);
}

std::unique_ptr<http::Client> ApiServer::acquireClient() {
  const auto idle = idle_.lock();
  // Idle connections are dropped before the server closes them, which would fail the next request.
  std::erase_if(*idle, [](const IdleClient& entry) { return Clock::now() - entry.since > 30s; });
  if (idle->empty()) return std::make_unique<http::Client>(endpoint_);
  std::unique_ptr<http::Client> client = std::move(idle->back().client);
  idle->pop_back();
  return client;
}

Json ApiServer::call(const std::string& method, const std::string& path, const Json& body) {
  return callAs(readServiceAccountToken(), method, path, body);
}

Json ApiServer::callAs(const std::string& token, const std::string& method, const std::string& path,
                       const Json& body) {
  // The token is sent in an HTTP header, so its characters are restricted.
  if (!hasOnlyAllowedCharacters(token, "-._~+/=:")) {
    throw http::HttpError(401, "the bearer token is not valid");
  }
  std::unique_ptr<http::Client> client = acquireClient();
  client->setBearerToken(token);
  client->setContentType(getContentType(method, body));
  const std::optional<http::Response> response =
      client->send(method, path, body.is_null() ? "" : toJsonString(body), kCallTimeout);
  if (!response)
    throw http::HttpError(503, "the API server is unreachable: " + client->lastError());
  idle_.lock()->push_back({std::move(client), Clock::now()});

  Json parsedBody = Json::parse(response->body, nullptr, /*allow_exceptions=*/false);
  if (response->status < 300 && parsedBody.is_object()) return parsedBody;
  const std::string cause = getString(parsedBody, "/message");
  throw http::HttpError(response->status >= 400 && response->status < 500 ? response->status : 503,
                        cause.empty() ? response->body.substr(0, 200) : cause);
}

std::string ApiServer::list(const std::string& token, const std::string& query,
                            const std::function<void(Json&)>& onItem) {
  for (std::string next;;) {
    Json page = callAs(token, "GET", query + "limit=500&continue=" + http::percentEncode(next));
    for (Json& item : page["items"]) onItem(item);
    next = getString(page, "/metadata/continue");
    if (next.empty()) return getString(page, "/metadata/resourceVersion");
  }
}

}  // namespace lockstep::kube
