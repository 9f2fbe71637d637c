#include "elastic/coordinator_store.h"

#include "base/error.h"

namespace lockstep {

std::optional<std::string> CoordinatorStore::sendRequest(const std::string& key,
                                                         std::optional<std::string> value) {
  const auto response = client_.tryCall(StoreRequest{generation_, key, std::move(value)}, 2s);
  if (!response) throw PeerLost("the coordinator is not responding");
  if (response->hasGenerationEnded)
    throw PeerLost(fmt::format("generation {} has ended", generation_));
  return response->value;
}

void CoordinatorStore::set(const std::string& key, const std::string& value) {
  sendRequest(key, value);
}

std::string CoordinatorStore::get(const std::string& key, TimePoint deadline,
                                  std::stop_token stop) {
  while (Clock::now() < deadline && !stop.stop_requested()) {
    if (auto value = sendRequest(key, std::nullopt)) return *value;
  }
  throw PeerLost(fmt::format("no rank set the rendezvous key '{}' before the timeout", key));
}

}  // namespace lockstep
