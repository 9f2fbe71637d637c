#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

namespace lockstep::http {

using ChunkHandler = std::function<void(std::string_view)>;

struct Request {
  std::string method;
  std::string path;
  std::map<std::string, std::string> query;
  std::string bearerToken;
  std::string peerAddress;
  uint64_t contentLength = 0;  // This is 0 for a chunked body.
  std::string body;
  // For PUT, `body` is empty, and this function passes the body in chunks to its argument. It
  // returns false if the body is truncated.
  std::function<bool(const ChunkHandler&)> streamBody;

  // Returns true for GET and HEAD. The server ignores their bodies, so accepting such a request
  // without `bearerToken` does not let an unauthenticated client upload data.
  bool isReadOnly() const { return method == "GET" || method == "HEAD"; }
  std::string getQueryParameter(const std::string& name,
                                const std::string& defaultValue = "") const {
    return query.contains(name) ? query.at(name) : defaultValue;
  }
};

struct Response {
  int status = 200;
  std::string body;
  std::string contentType = "application/json";
  std::map<std::string, std::string> headers;  // Unescaped, so never put user input here.
  // If set, this replaces `body`. The server calls it until it returns nullopt or the client
  // disconnects. It may block briefly and return an empty chunk.
  std::function<std::optional<std::string>()> nextChunk;
};

// An HTTP error status. If a handler throws it, the server responds with a problem document.
struct HttpError : std::runtime_error {
  HttpError(int code, const std::string& detail) : std::runtime_error(detail), status(code) {}

  int status;
};

// Returns a response with an RFC 9457 problem document.
Response makeProblemResponse(int status, const std::string& detail);
// Returns the `detail` of a problem document, or else a message with the HTTP status.
std::string getProblemDetail(const Response& response);

}  // namespace lockstep::http
