#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "http/message.h"
#include "http/tls.h"

namespace lockstep::http {

// A request that exceeds one of these limits is rejected, and its connection is closed.
constexpr size_t kMaxHeaderBytes = size_t{16} << 10;
constexpr size_t kMaxBodyBytes = size_t{8} << 20;
constexpr size_t kMaxStreamedBytes = size_t{1} << 40;  // For a PUT body, instead of kMaxBodyBytes.
constexpr size_t kMaxConnections = 4096;
// This allows 300 workers per host, with up to five connections each. Loopback is exempt.
constexpr size_t kMaxConnectionsPerHost = 1500;

// `admitRequest` and `handle` may throw HttpError.
struct Handlers {
  // Authenticates a request before its body is read. Returning false responds with 401.
  std::function<bool(const Request&)> admitRequest;
  // Runs on the connection's thread, so it may block. An exception other than HttpError is logged,
  // and the client gets a 500 without its message.
  std::function<Response(const Request&)> handle;
  // If set, this is called with the path and status of each response, for metrics.
  std::function<void(const std::string&, int)> onResponse;
};

// Compares two secrets in constant time.
bool areSecretsEqual(const std::string& actual, const std::string& expected);

// Returns HMAC-SHA256(key, subject) in hexadecimal.
std::string deriveSecret(const std::string& key, const std::string& subject);

// An HTTP server that runs from construction to destruction. The destructor waits for running
// handlers.
class Server {
 public:
  // Port 0 selects a free port. Throws Unavailable if binding fails. If `certificate` is set, the
  // server accepts only TLS, and the certificate must outlive it.
  Server(const std::string& address, int port, Handlers handlers,
         Certificate* certificate = nullptr);
  ~Server();

  int port() const { return port_; }
  const std::string& url() const { return url_; }

 private:
  class Listener;

  std::unique_ptr<Listener> listener_;
  int port_;
  std::string url_;
  std::thread acceptor_;
};

}  // namespace lockstep::http
