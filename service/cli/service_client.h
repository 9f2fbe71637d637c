#pragma once

#include <stdexcept>

#include "base/file.h"
#include "http/client.h"
#include "spec/yaml.h"

namespace lockstep {

struct ServiceUnreachable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A REST client for the `lockstep serve` process at LOCKSTEP_URL, authenticated by LOCKSTEP_TOKEN.
// A 4xx response throws an InputError with the service's message.
class ServiceClient {
 public:
  using Query = std::map<std::string, std::string>;

  // If `namespaceName` is empty, the manifest's namespace or the service's default applies.
  explicit ServiceClient(std::string namespaceName);

  Json call(const std::string& method, const std::string& path, const std::string& body = "",
            const Query& query = {});
  void stream(const std::string& path, const Query& query, const http::ChunkHandler& handler);
  void upload(const std::string& path, const Path& file);

 private:
  std::string makeTarget(const std::string& path, Query query) const;
  http::Response checkResponse(std::optional<http::Response> response) const;

  std::string url_;
  std::string namespaceName_;
  http::Client http_;
};

// Returns "/v1/jobs/NAME".
std::string getJobPath(const std::string& name);

}  // namespace lockstep
