#pragma once

#include "base/memory.h"
#include "telemetry/telemetry.h"

namespace lockstep {

// The Telemetry of a pod's workers, in shared memory. The workers write it, and their supervisor
// process, lockstep-pod, reads it.
class SharedCounters {
 public:
  // This environment variable gives lockstep-pod's descendant processes the shared memory's path.
  static constexpr const char* kEnvVar = "LOCKSTEP_TELEMETRY";

  // Maps lockstep-pod's counters. Allocates new ones if there is no lockstep-pod, or if it has
  // counters for fewer than `minWorkerCount` workers.
  static SharedCounters attachToPod(int minWorkerCount);
  explicit SharedCounters(int workerCount);

  // Returns the value for kEnvVar. This process must have allocated the counters.
  std::string getEnvValue() const;
  std::span<Telemetry> all() const {
    return (ownedMemory_ ? ownedMemory_->mapping() : podMapping_).as<Telemetry>();
  }
  Telemetry& operator[](int worker) const { return all()[static_cast<size_t>(worker)]; }

 private:
  explicit SharedCounters(Mapping podMapping) : podMapping_(std::move(podMapping)) {}

  std::optional<SharedMemory> ownedMemory_;
  Mapping podMapping_;
};

}  // namespace lockstep
