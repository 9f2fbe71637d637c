#include "http/client.h"

#include <csignal>
#include <regex>

#include <httplib.h>

#include "base/error.h"

namespace lockstep::http {

Url::Url(const std::string& text) {
  constexpr int kMaxPort = 65535;
  std::smatch parts;
  const std::regex pattern(R"(http(s?)://([^:/?#]+)(?::(\d{1,5}))?(/.*?)??/?)");
  if (!std::regex_match(text, parts, pattern) ||
      (parts[3].matched && std::stoi(parts[3]) > kMaxPort)) {
    throw InputError("'{}' is not of the form http[s]://HOST[:PORT]", text);
  }
  isSecure = parts[1] == "s";
  host = parts[2];
  const int defaultPort = isSecure ? 443 : 80;
  port = parts[3].matched ? std::stoi(parts[3]) : defaultPort;
  path = parts[4];
}

std::string percentEncode(const std::string& text) {
  constexpr std::string_view kUnescaped =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.!~*'()";
  std::string encoded;
  for (const char character : text) {
    if (kUnescaped.contains(character)) {
      encoded += character;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(character));
    }
  }
  return encoded;
}

namespace {

std::string describeError(httplib::Error error) {
  switch (error) {
    case httplib::Error::SSLServerVerification:
      return "the server's certificate is not trusted, or does not match the host name";
    case httplib::Error::SSLLoadingCerts:
      return "the CA certificate file cannot be read";
    case httplib::Error::SSLConnection:
      return "the TLS handshake failed";
    case httplib::Error::Read:
    case httplib::Error::Write:
      return "the connection was interrupted";
    default:
      return "the connection could not be established";
  }
}

// Makes a request to a dead host fail within seconds, however long the request's timeout is.
void enableTcpKeepAlive(int socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 2);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 15'000);
}

}  // namespace

Client::Client(const Endpoint& endpoint)
    : basePath_(endpoint.url.path),
      client_(std::make_unique<httplib::Client>(
          fmt::format("{}://{}:{}", endpoint.url.isSecure ? "https" : "http", endpoint.url.host,
                      endpoint.url.port))) {
  std::signal(SIGPIPE, SIG_IGN);  // cpp-httplib writes without MSG_NOSIGNAL.
  setBearerToken(endpoint.bearerToken);
  client_->set_ca_cert_path(endpoint.caFile);
  client_->set_socket_options(enableTcpKeepAlive);
  client_->set_keep_alive(true);
  client_->set_tcp_nodelay(true);
}

Client::~Client() = default;

void Client::setBearerToken(const std::string& token) {
  client_->set_bearer_token_auth(token);
}

void Client::interrupt() {
  client_->stop();
}

void Client::setTimeout(Duration timeout) {
  client_->set_connection_timeout(std::min<Duration>(timeout, 10s));
  client_->set_read_timeout(timeout);
  client_->set_write_timeout(timeout);
}

std::optional<Response> Client::send(const std::string& method, const std::string& target,
                                     const std::string& json, Duration timeout,
                                     const ChunkHandler& handler) {
  setTimeout(timeout);
  Response response;
  httplib::Request request;
  request.method = method;
  request.path = basePath_ + target;
  request.body = json;
  if (!json.empty()) request.set_header("Content-Type", contentType_);
  request.response_handler = [&](const httplib::Response& head) {
    response.status = head.status;
    return true;
  };
  request.content_receiver = [&](const char* data, size_t size, uint64_t, uint64_t) {
    if (handler && response.status == 200) {
      handler({data, size});
    } else {
      response.body.append(data, size);
    }
    return true;
  };
  const httplib::Result result = client_->send(request);
  lastError_ = describeError(result.error());
  if (!result) return std::nullopt;
  response.status = result->status;
  response.contentType = result->get_header_value("Content-Type");
  return response;
}

std::optional<Response> Client::put(const std::string& target, ConstBytes body, Duration timeout) {
  constexpr size_t kChunkBytes = size_t{1} << 20;
  setTimeout(timeout);
  const auto provide = [&](size_t offset, size_t remaining, httplib::DataSink& sink) {
    return sink.write(reinterpret_cast<const char*>(&body[offset]),
                      std::min(remaining, kChunkBytes));
  };
  const httplib::Result result =
      client_->Put(basePath_ + target, body.size(), provide, "application/octet-stream");
  lastError_ = describeError(result.error());
  if (!result) return std::nullopt;
  return Response{result->status, result->body, result->get_header_value("Content-Type")};
}

}  // namespace lockstep::http
