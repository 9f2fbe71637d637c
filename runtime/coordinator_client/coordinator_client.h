#pragma once

#include <optional>

#include "http/client.h"
#include "protocol/messages.h"

namespace lockstep {

http::Endpoint getCoordinatorEndpoint();

// Sends protocol requests to the coordinator. It is not thread-safe. A 4xx response, which means
// that the job no longer exists, throws std::runtime_error. Requests are idempotent, so methods
// without the `try` prefix retry until the coordinator responds.
class CoordinatorClient {
 public:
  explicit CoordinatorClient(const http::Endpoint& coordinator) : http_(coordinator) {}

  template <typename Request>
  std::optional<typename Request::Response> tryCall(const Request& request, Duration timeout) {
    const std::string route = Request::kRoute;
    const auto response = checkResponse(route, http_.post("/" + route, encode(request), timeout));
    if (!response) return std::nullopt;
    return decode<typename Request::Response>(response->body);
  }

  template <typename Request>
  Request::Response call(const Request& request) {
    while (true) {
      if (auto response = tryCall(request, kRequestTimeout)) return *response;
    }
  }

  // Throws ResourceExhausted if the coordinator has no storage space for the file.
  void uploadFile(const std::string& route, const Path& file);
  // Returns false if the request should be retried.
  bool tryDeleteFile(const std::string& route) {
    return checkResponse(route, http_.send("DELETE", "/" + route, "", kRequestTimeout)).has_value();
  }
  // Returns false, and removes `file`, if `route` is not found.
  bool downloadFile(const std::string& route, const Path& file);

 private:
  static constexpr Duration kRequestTimeout = 10s;

  // Returns `response`, or nullopt if the request should be retried.
  std::optional<http::Response> checkResponse(const std::string& route,
                                              std::optional<http::Response> response,
                                              std::initializer_list<int> allowedStatuses = {});

  http::Client http_;
  std::optional<TimePoint> unreachableSince_;
};

}  // namespace lockstep
