#pragma once

#include <span>
#include <string_view>

#include "base/clock.h"
#include "results/timeline.h"

namespace lockstep {

// Error messages that come from pods are truncated to this length.
constexpr size_t kMaxErrorMessageBytes = 8000;

// The clocks, storage and notifications that CoordinatorCore needs. Coordinator implements them
// with real I/O, and tests/simulation implements them in memory.
class CoordinatorEffects {
 public:
  virtual ~CoordinatorEffects() = default;

  virtual TimePoint getMonotonicTime() const = 0;
  virtual double getUnixTime() const = 0;

  // Persists `generation`, the job's new membership, before it returns. May throw StoreUnavailable.
  virtual void storeGeneration(const Generation& generation) = 0;
  // Reports an event outside the output directory: on stderr and as a Kubernetes Event.
  virtual void emitEvent(EventKind kind, const std::string& message) = 0;

  // These functions write to the output directory, and throw if the write fails.
  virtual void appendEvent(const TimelineEvent& event) = 0;
  virtual void appendInterval(const TimelineInterval& interval) = 0;
  virtual void appendSteps(std::span<const StepRecord> records) = 0;
  virtual void appendLogMessage(std::string_view message) = 0;
  virtual void appendPodOutput(std::string_view lines) = 0;
  // Returns the last step in the step log, or 0 if the log is empty.
  virtual int64_t getLoggedStep() const = 0;

  // Makes the controller reconcile without waiting for its next interval.
  virtual void wakeController() = 0;
  // Makes long-polling requests check again whether their response is ready.
  virtual void wakePendingRequests() = 0;
};

}  // namespace lockstep
