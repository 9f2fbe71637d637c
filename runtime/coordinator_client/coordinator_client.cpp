#include "coordinator_client/coordinator_client.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"

namespace lockstep {

http::Endpoint getCoordinatorEndpoint() {
  return {http::Url(requireEnv(kCoordinatorEnvVar)), requireEnv(kSecretEnvVar),
          getEnvOr(kCaFileEnvVar, "")};
}

std::optional<http::Response> CoordinatorClient::checkResponse(
    const std::string& route, std::optional<http::Response> response,
    std::initializer_list<int> allowedStatuses) {
  if (response &&
      (response->status < 300 || std::ranges::count(allowedStatuses, response->status) > 0)) {
    unreachableSince_.reset();
    return response;
  }
  if (response && response->status < 500) {
    throw std::runtime_error(fmt::format("the coordinator rejected '{}' with HTTP status {}: {}",
                                         route, response->status, response->body));
  }
  if (!unreachableSince_) unreachableSince_ = Clock::now();
  if (Clock::now() - *unreachableSince_ > kRequestTimeout) {
    logLine("The coordinator is not responding to '{}' ({}); retrying.", route,
            response ? response->body : http_.lastError());
    unreachableSince_ = Clock::now() + 10min;  // Suppresses this message for 10 minutes.
  }
  std::this_thread::sleep_for(50ms);  // Back off here, because callers retry immediately.
  return std::nullopt;
}

void CoordinatorClient::uploadFile(const std::string& route, const Path& file) {
  constexpr int kConflict = 409;
  constexpr int kInsufficientStorage = 507;
  const Mapping content = mapFile(file);
  std::optional<http::Response> response;
  while (!response) {
    // Use a longer timeout, because the coordinator calls fsync on the file before it responds.
    response = checkResponse(route, http_.put("/" + route, content.bytes(), 6 * kRequestTimeout),
                             {kConflict, kInsufficientStorage});
  }
  if (response->status == kInsufficientStorage)
    throw ResourceExhausted("{}", http::getProblemDetail(*response));
}

bool CoordinatorClient::downloadFile(const std::string& route, const Path& file) {
  constexpr int kNotFound = 404;
  std::optional<http::Response> response;
  while (!response) {
    OutputFile output(file);
    const auto write = [&](std::string_view chunk) { output.write(chunk); };
    response = checkResponse(route, http_.send("GET", "/" + route, "", kRequestTimeout, write),
                             {kNotFound});
  }
  if (response->status == kNotFound) std::filesystem::remove(file);
  return response->status != kNotFound;
}

}  // namespace lockstep
