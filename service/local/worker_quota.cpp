#include "local/worker_quota.h"

#include <algorithm>

namespace lockstep {

int WorkerQuota::addJob(int running, int desired) {
  const std::scoped_lock lock(mutex_);
  allocations_[nextAllocationId_] = {running, desired};
  return nextAllocationId_++;
}

void WorkerQuota::removeJob(int allocationId) {
  const std::scoped_lock lock(mutex_);
  allocations_.erase(allocationId);
}

int WorkerQuota::requestWorkers(int allocationId, int running, int desired) {
  const std::scoped_lock lock(mutex_);
  Allocation& current = allocations_.at(allocationId);
  // A job keeps its grant when `running` drops, as it does while a pod is being replaced.
  current = {.granted = std::max(running, std::min(current.granted, desired)), .desired = desired};
  if (current.granted >= desired) return desired;
  int available = capacity_;
  for (const auto& [other, allocation] : allocations_) {
    // Earlier waiting jobs go first, except those that need more than capacity_, which is possible
    // after a service restart with a lower --max-workers.
    if (other < allocationId && allocation.desired > allocation.granted &&
        allocation.desired <= capacity_) {
      return current.granted;
    }
    if (other != allocationId) available -= allocation.granted;
  }
  if (desired <= available) current.granted = desired;
  return current.granted;
}

}  // namespace lockstep
