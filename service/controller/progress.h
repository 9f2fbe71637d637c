#pragma once

#include <deque>
#include <map>

#include "protocol/status.h"

namespace lockstep {

using TimeBreakdowns = std::map<WorkerId, TimeBreakdown>;

// Returns `now` minus `before`, for each worker that is in both.
TimeBreakdowns subtractTimeBreakdowns(const TimeBreakdowns& before, const TimeBreakdowns& now);

// Aggregates the workers' reports into the progress, throughput and straggler fields of a job's
// status. It does no I/O.
class ProgressTracker {
 public:
  // `last` is the latest step that is known to be committed.
  ProgressTracker(const StepRecord& last, Generation generation)
      : lastRecord_(last), generation_(std::move(generation)) {}

  void recordReport(const WorkerReport& report);
  void beginGeneration(const Generation& generation, double unixTime);
  // Discards the progress after `step`, which no worker or checkpoint holds any more.
  void rollBackTo(int64_t step);
  // Re-evaluates which rank is the straggler; call it several times per second.
  void updateStraggler(double unixTime);

  int64_t step() const { return lastRecord_.step; }

  int64_t stepsPerEpoch() const { return epoch_.steps; }
  double samplesPerStep() const;
  TimeBreakdowns getMemberTimeBreakdowns() const;
  // Sets the progress fields of `status`. The throughput covers the last few seconds, or the entire
  // run if `isFinished` is true.
  void populateStatus(const TrainingSpec& training, bool isFinished, JobStatus& status) const;

 private:
  struct WorkerInfo {
    WorkerProcess process;
    WorkerCounters counters;
  };

  double computeThroughputSince(const StepRecord& earlier) const;

  StepRecord lastRecord_;
  std::optional<StepRecord> firstRecord_;
  std::deque<StepRecord> recentRecords_;
  EpochSize epoch_;
  Generation generation_;
  std::map<WorkerId, WorkerInfo> workers_;

  double windowStartTime_ = 0;
  int64_t windowStartStep_ = 0;
  TimeBreakdowns windowStartTotals_;
  std::optional<int> straggler_;
};

}  // namespace lockstep
