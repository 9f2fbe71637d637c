#include <arpa/inet.h>
#include <sys/socket.h>

#include <atomic>
#include <latch>

#include "base/file_descriptor.h"
#include "http/client.h"
#include "http/server.h"
#include "support/error_message.h"

namespace lockstep::http {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::Not;
using testing::StartsWith;

// A client on a raw socket, because an HTTP library would not send most of these requests.
class RawClient {
 public:
  explicit RawClient(const Server& server)
      : socket_(checkSyscall(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")) {
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(static_cast<uint16_t>(server.port())),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    checkSyscall(
        connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
        "connect");
  }

  // Errors are ignored, because the server may close the connection before all bytes are sent.
  void write(const std::string& text) const {
    send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL);
  }
  void stopWriting() const { shutdown(socket_.get(), SHUT_WR); }

  std::string readUntilClosed() const {
    std::string text;
    std::array<char, 4096> block{};
    for (ssize_t count = 0; (count = recv(socket_.get(), block.data(), block.size(), 0)) > 0;) {
      text.append(block.data(), static_cast<size_t>(count));
    }
    return text;
  }

 private:
  FileDescriptor socket_;
};

std::string makeRequestHead(std::string_view methodAndPath, std::string_view headers = "") {
  return fmt::format("{} HTTP/1.1\r\nAuthorization: Bearer secret\r\n{}\r\n", methodAndPath,
                     headers);
}

std::string makePost(const std::string& body, std::string_view headers = "") {
  return makeRequestHead("POST /echo",
                         fmt::format("{}Content-Length: {}\r\n", headers, body.size())) +
         body;
}

std::string makeChunkedPost(const std::string& body) {
  return makeRequestHead("POST /echo", "Transfer-Encoding: chunked\r\n") +
         fmt::format("{:x}\r\n{}\r\n0\r\n\r\n", body.size(), body);
}

class HttpServer : public testing::Test {
 protected:
  // This exceeds the size of cpp-httplib's default thread pool.
  static constexpr int kLongPollCount = 40;

  std::string sendRequest(const std::string& request) const {
    const RawClient client(server_);
    client.write(request);
    client.stopWriting();
    return client.readUntilClosed();
  }

  Response handle(const Request& request) {
    ++handledCount_;
    if (request.path == "/throw") throw std::runtime_error("a private detail");
    if (request.path == "/poll") pollers_.arrive_and_wait();
    return {.body = fmt::format("{} {} <{}>", request.method, request.path, request.body)};
  }

  std::atomic<int> handledCount_ = 0;
  std::latch pollers_{kLongPollCount};
  Server server_{
      "127.0.0.1",
      0,
      {.admitRequest =
           [](const Request& request) { return areSecretsEqual(request.bearerToken, "secret"); },
       .handle = [this](const Request& request) { return handle(request); }}};
};

TEST_F(HttpServer, DispatchesEveryMethodWithPathAndBody) {
  for (const std::string method : {"GET", "POST", "PUT", "PATCH", "DELETE"}) {
    EXPECT_THAT(sendRequest(makeRequestHead(method + " /a/b?c=d")),
                AllOf(StartsWith("HTTP/1.1 200"), EndsWith(method + " /a/b <>")));
  }
  EXPECT_THAT(sendRequest(makePost("hello")), EndsWith("POST /echo <hello>"));
  EXPECT_THAT(sendRequest(makeChunkedPost("hello")), EndsWith("POST /echo <hello>"));
}

TEST_F(HttpServer, IgnoresContentType) {
  const std::string body(20'000, 'x');
  for (const char* type : {"application/x-www-form-urlencoded", "multipart/form-data"}) {
    EXPECT_THAT(sendRequest(makePost(body, fmt::format("Content-Type: {}\r\n", type))),
                EndsWith("<" + body + ">"));
  }
}

TEST_F(HttpServer, SupportsKeepAlive) {
  std::string requests;
  for (int i = 0; i < 20; ++i) requests += makePost(std::to_string(i));
  EXPECT_THAT(sendRequest(requests), EndsWith("<19>"));
  EXPECT_EQ(handledCount_, 20);
}

TEST_F(HttpServer, RejectsInvalidTokens) {
  for (const char* header :
       {"X: y", "Authorization: secret", "Authorization: Bearer", "Authorization: Bearer secre",
        "Authorization: Bearer secrets", "Authorization: Bearer Secret"}) {
    EXPECT_THAT(sendRequest(fmt::format("GET / HTTP/1.1\r\n{}\r\n\r\n", header)),
                AllOf(StartsWith("HTTP/1.1 401"), HasSubstr("application/problem+json")));
  }
  EXPECT_EQ(handledCount_, 0);
}

TEST_F(HttpServer, RejectsAndClosesBeforeReadingTheBody) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {"POST / HTTP/1.1\r\nContent-Length: 10\r\n\r\n", "HTTP/1.1 401"},
      {makeRequestHead("POST /", fmt::format("Content-Length: {}\r\n", kMaxBodyBytes + 1)),
       "HTTP/1.1 413"},
      {makeRequestHead("POST /", "Content-Length: 10\r\nContent-Encoding: gzip\r\n"),
       "HTTP/1.1 415"}};
  for (const auto& [request, status] : cases) {
    const RawClient client(server_);
    client.write(request);
    EXPECT_THAT(client.readUntilClosed(), StartsWith(status));
  }
}

TEST_F(HttpServer, NeverParsesAnUnreadBodyAsARequest) {
  const std::string inner = makeRequestHead("DELETE /job");
  const std::string length = fmt::format("Content-Length: {}\r\n", inner.size());
  EXPECT_THAT(sendRequest("POST / HTTP/1.1\r\n" + length + "\r\n" + inner),
              Not(HasSubstr("DELETE")));
  EXPECT_EQ(handledCount_, 0);
  // Newer versions of cpp-httplib read the body of a GET, and the handler then echoes it. So the
  // test looks for "DELETE /job <", which appears only if the DELETE itself was handled.
  EXPECT_THAT(sendRequest(makeRequestHead("GET /", length) + inner),
              Not(HasSubstr("DELETE /job <")));
  EXPECT_EQ(handledCount_, 1);
}

TEST_F(HttpServer, AcceptsABodyAtTheSizeLimit) {
  EXPECT_GT(sendRequest(makePost(std::string(kMaxBodyBytes, 'x'))).size(), kMaxBodyBytes);
  EXPECT_EQ(handledCount_, 1);
}

TEST_F(HttpServer, RejectsOversizedOrMalformedRequestsAndKeepsServing) {
  std::string manyHeaders;
  while (manyHeaders.size() < kMaxHeaderBytes) manyHeaders += "X: y\r\n";
  for (const std::string& request :
       {makeRequestHead("GET /", manyHeaders),
        makeRequestHead("GET /" + std::string(kMaxHeaderBytes, 'x')),
        makeChunkedPost(std::string(kMaxBodyBytes + 1, 'x')),
        makeRequestHead("POST /", "Content-Length: -1\r\n"),
        makeRequestHead("POST /", "Content-Length: 10\r\n") + "short", makeRequestHead("FETCH /"),
        std::string("\x16\x03\x01 not HTTP\r\n\r\n")}) {
    EXPECT_THAT(sendRequest(request), Not(HasSubstr("200 OK")));
  }
  EXPECT_EQ(handledCount_, 0);
  EXPECT_THAT(sendRequest(makePost("next")), EndsWith("<next>"));
}

TEST_F(HttpServer, IgnoresRangeHeaders) {
  for (const char* range : {"bytes=0-1", "bytes=500-", "bytes=-500", "bytes=0-1,500-600"}) {
    EXPECT_THAT(sendRequest(makeRequestHead("GET /", fmt::format("Range: {}\r\n", range))),
                AllOf(StartsWith("HTTP/1.1 200"), EndsWith("GET / <>")));
  }
}

TEST_F(HttpServer, DoesNotLeakExceptionMessages) {
  EXPECT_THAT(sendRequest(makeRequestHead("GET /throw")),
              AllOf(StartsWith("HTTP/1.1 500"), Not(HasSubstr("private"))));
}

TEST_F(HttpServer, RunsManyBlockingHandlersConcurrently) {
  std::vector<RawClient> clients;
  clients.reserve(kLongPollCount);
  for (int i = 0; i < kLongPollCount; ++i) {
    clients.emplace_back(server_).write(makeRequestHead("GET /poll", "Connection: close\r\n"));
  }
  for (const RawClient& client : clients) EXPECT_THAT(client.readUntilClosed(), EndsWith("<>"));
}

TEST_F(HttpServer, DoesNotShareItsPort) {
  EXPECT_THAT(getErrorMessage([&] { const Server second("127.0.0.1", server_.port(), {}); }),
              HasSubstr("Address already in use"));
}

TEST(PercentEncode, EscapesReservedAndNonAsciiBytes) {
  EXPECT_EQ(percentEncode("aZ9-_.!~*'()"), "aZ9-_.!~*'()");
  EXPECT_EQ(percentEncode("a/b c+%&=?#\n\xC3\xA9"), "a%2Fb%20c%2B%25%26%3D%3F%23%0A%C3%A9");
}

TEST(StoppedHttpServer, ClosesIdleConnections) {
  for (int attempt = 0; attempt < 50; ++attempt) {
    auto server = std::make_unique<Server>("127.0.0.1", 0, Handlers());
    const RawClient client(*server);
    server.reset();
    EXPECT_EQ(client.readUntilClosed(), "");
  }
}

}  // namespace
}  // namespace lockstep::http
