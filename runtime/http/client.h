#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/memory.h"
#include "http/message.h"

namespace httplib {
class Client;
}

namespace lockstep::http {

// A parsed URL, such as "https://10.0.0.1:8080/some/path". The constructor throws InputError if
// `text` is not an HTTP or HTTPS URL.
struct Url {
  explicit Url(const std::string& text);

  bool isSecure = false;
  std::string host;
  int port = 0;
  std::string path;
};

struct Endpoint {
  Url url;
  std::string bearerToken;
  std::string caFile;  // The CA certificates in PEM. If empty, the system's are used.
};

// Percent-encodes `text` for use as a path segment or a query value.
std::string percentEncode(const std::string& text);

// An HTTP client with one keep-alive connection. It is not thread-safe. Each `target` is appended
// to the path of the endpoint's URL. A request returns nullopt if the server is unreachable or
// sends nothing for `timeout`.
class Client {
 public:
  explicit Client(const Endpoint& endpoint);
  ~Client();

  void setBearerToken(const std::string& token);
  void setContentType(std::string type) { contentType_ = std::move(type); }
  // Describes why the last request returned nullopt.
  const std::string& lastError() const { return lastError_; }
  // Cancels the request that another thread is making.
  void interrupt();

  // If `handler` is set, it receives the body of a 200 response, and Response::body stays empty.
  std::optional<Response> send(const std::string& method, const std::string& target,
                               const std::string& json, Duration timeout,
                               const ChunkHandler& handler = nullptr);
  std::optional<Response> post(const std::string& target, const std::string& json,
                               Duration timeout) {
    return send("POST", target, json, timeout);
  }
  std::optional<Response> put(const std::string& target, ConstBytes body, Duration timeout);

 private:
  void setTimeout(Duration timeout);

  std::string basePath_;
  std::string contentType_ = "application/json";
  std::string lastError_;
  std::unique_ptr<httplib::Client> client_;
};

}  // namespace lockstep::http
