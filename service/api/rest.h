#pragma once

#include "api/job_store.h"
#include "base/token_bucket.h"

namespace lockstep {

// Serves the user-facing REST routes that openapi.yaml describes. Thread-safe.
class RestApi {
 public:
  // These rate limits apply to each client address.
  static constexpr double kMaxRequestsPerSecond = 200;
  static constexpr double kMaxRequestBurst = 1000;

  RestApi(JobStore& store, ArtifactStore& artifacts) : store_(store), artifacts_(artifacts) {}

  http::Handlers handlers();
  std::map<int, uint64_t> getResponseCounts() { return *responseCounts_.lock(); }

 private:
  void admitRequest(const http::Request& request);
  void checkRateLimit(const std::string& address);
  http::Response handleRequest(const http::Request& request);

  JobStore& store_;
  ArtifactStore& artifacts_;
  Synchronized<std::map<std::string, TokenBucket>> rateLimiters_;
  Synchronized<std::map<int, uint64_t>> responseCounts_;
};

}  // namespace lockstep
