#pragma once

#include <map>
#include <mutex>

namespace lockstep {

// Divides a fixed number of workers among jobs, in FIFO order. Thread-safe.
class WorkerQuota {
 public:
  explicit WorkerQuota(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }

  // Adds a job to the queue, and returns the allocation ID that identifies it in later calls.
  int addJob(int running, int desired);
  void removeJob(int allocationId);
  // Returns how many workers the job may run. The grant grows to `desired` all at once or not at
  // all, and never while an earlier job is waiting.
  int requestWorkers(int allocationId, int running, int desired);

 private:
  struct Allocation {
    int granted = 0;
    int desired = 0;
  };

  const int capacity_;
  std::mutex mutex_;
  int nextAllocationId_ = 0;
  std::map<int, Allocation> allocations_;
};

}  // namespace lockstep
