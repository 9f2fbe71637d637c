#include "http/server.h"

#include <condition_variable>
#include <mutex>

#include <fmt/format.h>
#include <httplib.h>
#include <nlohmann/json.hpp>
#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "base/error.h"
#include "base/log.h"
#include "http/connection.h"

namespace lockstep::http {
namespace {

uint64_t getContentLength(const httplib::Request& request) {
  return std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10);
}

Request convertRequest(const httplib::Request& request) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string authorization = request.get_header_value("Authorization");
  return {.method = request.method,
          .path = request.path,
          .query = {request.params.begin(), request.params.end()},
          .bearerToken = authorization.starts_with(kScheme) ? authorization.substr(kScheme.size())
                                                            : std::string(),
          .peerAddress = request.remote_addr,
          .contentLength = getContentLength(request),
          .body = request.body};
}

// This is the connection that the current thread serves.
thread_local const Connection* currentConnection = nullptr;

// On failure the connection is closed without the terminating chunk, so the client sees an error.
bool sendNextChunk(const Response& response, httplib::DataSink& sink) try {
  const std::optional<std::string> chunk = response.nextChunk();
  if (!chunk) {
    sink.done();
    return true;
  }
  return chunk->empty() ? !currentConnection->isPeerClosed()
                        : sink.write(chunk->data(), chunk->size());
} catch (const std::exception&) {
  return false;
}

void copyResponse(httplib::Response& to, const Response& from) {
  to.status = from.status;
  to.headers.insert(from.headers.begin(), from.headers.end());
  if (from.status == 401) to.set_header("WWW-Authenticate", "Bearer");
  if (from.status == 429) to.set_header("Retry-After", "1");
  if (from.nextChunk) {
    to.set_chunked_content_provider(from.contentType, [from](size_t, httplib::DataSink& sink) {
      return sendNextChunk(from, sink);
    });
  } else if (!from.body.empty()) {
    to.set_content(from.body, from.contentType);
  }
}

Response logInternalError(const Request& request, const std::exception& error) {
  logLine("lockstep: {} {} failed: {}", request.method, request.path, error.what());
  return makeProblemResponse(500, "internal server error; see the server's log for the cause");
}

Response makeRejectionResponse(const httplib::Request& request, int status) {
  const std::string methods = "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS";
  if (!request.version.starts_with("HTTP/1.") || methods.contains(request.method)) {
    return makeProblemResponse(status, "the HTTP request is malformed");
  }
  Response rejection =
      makeProblemResponse(405, "the HTTP method is not supported; expected one of " + methods);
  rejection.headers["Allow"] = methods;
  return rejection;
}

size_t getBodyLimit(const httplib::Request& request) {
  return request.method == "PUT" ? kMaxStreamedBytes : kMaxBodyBytes;
}

bool declaresBody(const httplib::Request& request) {
  return request.has_header("Transfer-Encoding") || getContentLength(request) > 0;
}

// Disables the request handling that cpp-httplib would otherwise do automatically.
void normalizeRequest(httplib::Request& head) {
  // Without Content-Length, cpp-httplib would read a body until the client disconnects.
  if (!declaresBody(head)) head.set_header("Content-Length", "0");
  // With Content-Type, cpp-httplib would parse form bodies and apply its own size limits.
  head.headers.erase("Content-Type");
  // With Range, cpp-httplib would send only that range, but still with status 200.
  head.ranges.clear();
  // With Accept-Encoding, cpp-httplib would compress the body, which delays streamed log lines.
  head.headers.erase("Accept-Encoding");
}

// Runs each task on the accepting thread. The tasks only start a thread for the connection.
struct InlineTaskQueue : httplib::TaskQueue {
  // This is void or bool, depending on the version of cpp-httplib.
  using EnqueueResult = decltype(std::declval<TaskQueue>().enqueue({}));

  EnqueueResult enqueue(std::function<void()> task) override {
    task();
    return static_cast<EnqueueResult>(true);
  }
  void shutdown() override {}
};

// True if the current request was read completely, so the connection can be reused. cpp-httplib
// does not read the body of a GET.
thread_local bool requestWasRead = false;

}  // namespace

Response makeProblemResponse(int status, const std::string& detail) {
  const nlohmann::json document{{"status", status}, {"detail", detail}};
  return {status, document.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
          "application/problem+json"};
}

std::string getProblemDetail(const Response& response) {
  const auto document = nlohmann::json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  if (document.contains("detail") && document["detail"].is_string()) return document["detail"];
  return fmt::format("the server responded with HTTP status {}", response.status);
}

bool areSecretsEqual(const std::string& actual, const std::string& expected) {
  return actual.size() == expected.size() &&
         CRYPTO_memcmp(actual.data(), expected.data(), actual.size()) == 0;
}

std::string deriveSecret(const std::string& key, const std::string& subject) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  ensure(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
              reinterpret_cast<const unsigned char*>(subject.data()), subject.size(), digest.data(),
              nullptr) != nullptr,
         "OpenSSL must support HMAC-SHA256");
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

// Serves each connection on a dedicated thread, so long polls cannot delay other requests.
class Server::Listener : public httplib::Server {
 public:
  Listener(http::Handlers handlers, Certificate* certificate)
      : handlers_(std::move(handlers)), certificate_(certificate) {
    new_task_queue = [] { return new InlineTaskQueue; };
    set_tcp_nodelay(true);

    // Replace cpp-httplib's SO_REUSEPORT, which would let two servers bind the same port silently.
    set_socket_options([](int socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      const std::optional<Response> rejection = checkRequest(request);
      if (!rejection) return HandlerResponse::Unhandled;
      copyResponse(response, *rejection);
      return HandlerResponse::Handled;
    });
    const Handler dispatch = [this](const httplib::Request& request, httplib::Response& response) {
      requestWasRead = !declaresBody(request) || !request.body.empty();
      copyResponse(response, handleRequest(convertRequest(request)));
    };
    Get(".*", dispatch).Post(".*", dispatch).Patch(".*", dispatch).Delete(".*", dispatch);
    Options(".*", dispatch);
    Put(".*", [this](const httplib::Request& head, httplib::Response& response,
                     const httplib::ContentReader& reader) {
      Request request = convertRequest(head);
      request.streamBody = [&](const ChunkHandler& handler) {
        requestWasRead = reader([&](const char* data, size_t size) {
          handler({data, size});
          return true;
        });
        return requestWasRead;
      };
      copyResponse(response, handleRequest(request));
    });
    set_post_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (handlers_.onResponse) handlers_.onResponse(request.path, response.status);
    });
    // This handler covers the requests that cpp-httplib rejects itself.
    set_error_handler([](const httplib::Request& request, httplib::Response& response) {
      if (response.body.empty())
        copyResponse(response, makeRejectionResponse(request, response.status));
    });
  }

  // cpp-httplib listens with a backlog of only 5.
  void increaseBacklog() { ::listen(svr_sock_, SOMAXCONN); }

  // Unlike httplib::Server::stop(), this also works before the accepting thread has started.
  void stopAccepting() {
    const int listening = svr_sock_.exchange(INVALID_SOCKET);
    ::shutdown(listening, SHUT_RDWR);
    close(listening);
  }

  // Stops reading from all connections, and waits for the responses to in-flight requests.
  void closeConnections() {
    std::unique_lock lock(mutex_);
    for (const auto& [socket, peer] : connections_) ::shutdown(socket, SHUT_RD);
    connectionClosed_.wait(lock, [&] { return connections_.empty(); });
  }

 private:
  std::optional<Response> checkRequest(const httplib::Request& request) const {
    try {
      if (!handlers_.admitRequest(convertRequest(request)))
        return makeProblemResponse(401, "the bearer token is not valid");
    } catch (const HttpError& rejection) {
      return makeProblemResponse(rejection.status, rejection.what());
    } catch (const std::exception& error) {
      return logInternalError(convertRequest(request), error);
    }
    // Reject compressed bodies, because their decompressed size is unbounded.
    if (request.has_header("Content-Encoding")) {
      return makeProblemResponse(415,
                                 "Content-Encoding is not supported; send the body uncompressed");
    }
    if (getContentLength(request) > getBodyLimit(request)) {
      return makeProblemResponse(
          413, fmt::format("the body has {} bytes, which is over the limit of {} bytes",
                           getContentLength(request), getBodyLimit(request)));
    }
    return std::nullopt;
  }

  Response handleRequest(const Request& request) const {
    try {
      return handlers_.handle(request);
    } catch (const HttpError& rejection) {
      return makeProblemResponse(rejection.status, rejection.what());
    } catch (const std::exception& error) {
      return logInternalError(request, error);
    }
  }

  bool process_and_close_socket(socket_t socket) override {
    const std::scoped_lock lock(mutex_);
    const std::string peer = getPeerAddress(socket);
    const auto peerConnectionCount = static_cast<size_t>(std::ranges::count(
        connections_, peer, [](const auto& entry) -> auto& { return entry.second; }));
    if (connections_.size() >= kMaxConnections ||
        (peerConnectionCount >= kMaxConnectionsPerHost && !peer.starts_with("127."))) {
      close(socket);
      return false;
    }
    connections_[socket] = peer;
    std::thread([this, socket] {
      serve(socket);
      // Notify only at thread exit, so that thread-local destructors (such as OpenSSL's) cannot run
      // after the process has begun to exit.
      std::unique_lock exitLock(mutex_);
      connections_.erase(socket);
      close(socket);
      std::notify_all_at_thread_exit(connectionClosed_, std::move(exitLock));
    }).detach();
    return true;
  }

  // Newer versions of cpp-httplib take the addresses as arguments; older ones query the stream.
  bool process(this auto& self, Connection& connection, bool& closed, const auto& prepare) {
    if constexpr (requires { self.process_request(connection, false, closed, prepare); }) {
      return self.process_request(connection, false, closed, prepare);
    } else {
      return self.process_request(connection, connection.peer(), 0, "", 0, false, closed, prepare);
    }
  }

  void serve(int socket) {
    Connection connection(socket,
                          certificate_ != nullptr ? certificate_->getContext().get() : nullptr);
    currentConnection = &connection;
    for (bool closed = false; !closed && connection.waitForRequest();) {
      connection.setReadLimit(kMaxHeaderBytes);
      requestWasRead = false;
      const bool hasResponded = process(connection, closed, [&](httplib::Request& head) {
        normalizeRequest(head);
        connection.setReadLimit(getBodyLimit(head));
      });
      closed = closed || !hasResponded || !requestWasRead;
    }
    currentConnection = nullptr;
  }

  http::Handlers handlers_;
  Certificate* certificate_;
  std::mutex mutex_;
  std::condition_variable connectionClosed_;
  std::map<int, std::string> connections_;  // Maps each socket to its peer's address.
};

Server::Server(const std::string& address, int port, Handlers handlers, Certificate* certificate)
    : listener_(std::make_unique<Listener>(std::move(handlers), certificate)), port_(port) {
  if (port == 0) {
    port_ = listener_->bind_to_any_port(address);
  } else if (!listener_->bind_to_port(address, port)) {
    port_ = -1;
  }
  if (port_ < 0) {
    throw Unavailable("cannot listen on {}:{}: {}", address, port,
                      std::generic_category().message(errno));
  }
  listener_->increaseBacklog();
  url_ = fmt::format("{}://{}:{}", certificate != nullptr ? "https" : "http", address, port_);
  acceptor_ = std::thread([this] { listener_->listen_after_bind(); });
}

Server::~Server() {
  listener_->stopAccepting();
  acceptor_.join();
  listener_->closeConnections();
}

}  // namespace lockstep::http
