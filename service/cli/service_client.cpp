#include "cli/service_client.h"

#include <sstream>

#include "base/error.h"
#include "base/process.h"
#include "cli/commands.h"
#include "protocol/json.h"

namespace lockstep {
namespace {

// Creating a job computes the checksums of all its input files, which can take minutes.
constexpr Duration kRequestTimeout = 10min;

std::string readServiceToken() {
  std::string token;
  std::istringstream(requireEnv("LOCKSTEP_TOKEN")) >> token;
  return token;
}

}  // namespace

std::string getJobPath(const std::string& name) {
  if (name.empty() || name.contains('/')) {
    throw InputError("'{}' is not a valid job name: expected a non-empty name without '/'", name);
  }
  return "/v1/jobs/" + http::percentEncode(name);
}

ServiceClient::ServiceClient(std::string namespaceName)
    : url_(getEnvOr("LOCKSTEP_URL", "http://" + ServeArguments().listen)),
      namespaceName_(std::move(namespaceName)),
      http_({withContext("LOCKSTEP_URL", [&] { return http::Url(url_); }), readServiceToken(),
             getEnvOr(kCaFileEnvVar, "")}) {}

std::string ServiceClient::makeTarget(const std::string& path, Query query) const {
  if (!namespaceName_.empty()) query["namespace"] = namespaceName_;
  std::string target = path;
  for (const auto& [name, value] : query) {
    target += fmt::format("{}{}={}", target == path ? '?' : '&', name, http::percentEncode(value));
  }
  return target;
}

http::Response ServiceClient::checkResponse(std::optional<http::Response> response) const {
  if (!response || response->status == 503 || response->status == 429) {
    throw ServiceUnreachable(
        fmt::format("the service at {} is unavailable: {}", url_,
                    response ? http::getProblemDetail(*response) : http_.lastError()));
  }
  if (response->status < 300) return std::move(*response);
  const std::string cause = http::getProblemDetail(*response);
  if (response->status >= 500) throw std::runtime_error(cause);
  throw InputError("{}", cause);
}

Json ServiceClient::call(const std::string& method, const std::string& path,
                         const std::string& body, const Query& query) {
  const http::Response response =
      checkResponse(http_.send(method, makeTarget(path, query), body, kRequestTimeout));
  return response.status == 204 ? Json() : Json::parse(response.body);
}

void ServiceClient::stream(const std::string& path, const Query& query,
                           const http::ChunkHandler& handler) {
  // A followed log may have no new output for days.
  checkResponse(http_.send("GET", makeTarget(path, query), "", 24h * 20, handler));
}

void ServiceClient::upload(const std::string& path, const Path& file) {
  checkResponse(http_.put(makeTarget(path, {}), mapFile(file).bytes(), kRequestTimeout));
}

}  // namespace lockstep
