#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "device/accelerator.h"
#include "telemetry/telemetry.h"

namespace lockstep {

// Times NCCL collectives with device timestamps. A CUDA graph replays a step without calling the
// communicator, so the caller keeps the step's entries, and reports them after each replay.
class StreamProfiler {
 public:
  struct Entry {
    std::optional<Operation> operation;  // Empty for a wait by joinCommStream().
    size_t bytesSent = 0;
    bool blocksCompute = false;
  };

  // `telemetry` may be null.
  StreamProfiler(Accelerator& device, Telemetry* telemetry);

  // Calls `enqueueStep`, and returns an entry for each collective and wait that it enqueued. `slot`
  // is the index of the in-flight step, below Device::slotCount().
  std::vector<Entry> recordStep(size_t slot, const std::function<void()>& enqueueStep);
  // Adds a completed step to the telemetry. Returns the time that its compute stream was blocked.
  Duration reportStep(size_t slot, std::span<const Entry> entries) const;

  // Calls `enqueue` between two timestamps. Outside recordStep() it writes no timestamps, and adds
  // `entry` to the telemetry immediately.
  void measure(const Entry& entry, const std::function<void()>& enqueue);
  // Orders later compute-stream work after Stream::Comm, and measures the wait.
  void joinCommStream();

 private:
  // Entries of a step beyond this limit are counted, but not timed.
  static constexpr size_t kMaxTimedEntries = 1024;

  struct Interval {
    int64_t beginNanoseconds;
    int64_t endNanoseconds;
  };

  void recordTelemetry(const Entry& entry, Duration duration) const;

  Accelerator& device_;
  Telemetry* telemetry_;
  PinnedArray<Interval> intervals_;  // kMaxTimedEntries for each slot.
  std::optional<size_t> slot_;       // Set within recordStep.
  std::vector<Entry> entries_;
};

}  // namespace lockstep
