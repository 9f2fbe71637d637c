#pragma once

#include "collective/store.h"
#include "coordinator_client/coordinator_client.h"

namespace lockstep {

// The rendezvous store of one generation (see participant.h), hosted by the coordinator.
class CoordinatorStore final : public Store {
 public:
  CoordinatorStore(CoordinatorClient& client, int64_t generation)
      : client_(client), generation_(generation) {}

  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key, TimePoint deadline, std::stop_token stop) override;

 private:
  std::optional<std::string> sendRequest(const std::string& key, std::optional<std::string> value);

  CoordinatorClient& client_;
  int64_t generation_;
};

}  // namespace lockstep
