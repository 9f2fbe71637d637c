#pragma once

#include <condition_variable>

#include "collective/store.h"
#include "http/client.h"
#include "http/server.h"
#include "lockstep/process_group.h"

namespace lockstep {

// A rendezvous store that rank 0 serves over HTTP. It is not thread-safe.
class RankZeroStore final : public Store {
 public:
  explicit RankZeroStore(const ProcessGroup::Options& options);

  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key, TimePoint deadline, std::stop_token stop) override;

 private:
  http::Response serve(const http::Request& request);
  std::string call(const std::string& key, const std::string& value, TimePoint deadline,
                   const std::stop_token& stop);

  Duration timeout_;
  std::string route_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
  // Maps each rank to the random token that identifies its RankZeroStore instance.
  std::map<std::string, std::string> rankTokens_;
  std::optional<http::Server> server_;
  http::Client client_;
};

}  // namespace lockstep
