#include "elastic/static_process_group.h"

#include "base/machine.h"
#include "base/process.h"
#include "protocol/messages.h"
#include "telemetry/shared_counters.h"

namespace lockstep {
namespace {

// A host name often resolves to a loopback address, which peers on other hosts cannot reach.
std::string getAdvertisedAddress(const std::string& masterAddress) {
  std::string address = getEnvOr(kAddressEnvVar, "");
  if (address.empty() && !masterAddress.empty()) address = getLocalAddressForPeer(masterAddress);
  return address.empty() || address.starts_with("127.") ? findExternalAddress() : address;
}

CommunicatorOptions negotiateOptions(Store& store, const StaticProcessGroup::Options& requested) {
  CommunicatorOptions options{
      .connectTimeout = requested.timeout,
      .stallTimeout = requested.timeout,
      .linkTimeout = std::min<Duration>(requested.timeout, 60s),
      .telemetry = requested.recordsTelemetry ? &getProcessTelemetry() : nullptr};
  if (requested.size == 1) return options;
  const std::string host = getHostIdentity();
  const TimePoint deadline = Clock::now() + requested.timeout;
  store.set(fmt::format("host/{}", requested.rank), host);
  for (int rank = 0; rank < requested.size; ++rank) {
    if (store.get(fmt::format("host/{}", rank), deadline, {}) == host) continue;
    options.backend = BackendKind::Gloo;
    options.address = getAdvertisedAddress(requested.masterAddress);
    break;
  }
  return options;
}

}  // namespace

Telemetry& getProcessTelemetry() {
  static const int index = std::clamp(std::stoi(getEnvOr("LOCAL_RANK", "0")), 0, 1023);
  // This is never destroyed, because a group may outlive the static variables of this file.
  static const auto* counters = new SharedCounters(SharedCounters::attachToPod(index + 1));
  return (*counters)[index];
}

StaticProcessGroup::StaticProcessGroup(Store& store, const Options& options)
    : communicator(store, options.rank, options.size, *device, negotiateOptions(store, options)) {
  // After this barrier, no rank uses the store, so the caller may destroy it.
  communicator.barrier();
}

}  // namespace lockstep
