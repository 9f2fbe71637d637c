#pragma once

#include "elastic/stall_watchdog.h"
#include "strategies/training_task.h"

namespace lockstep {

// The objects and settings that the steps of one generation (a fixed set of workers) use.
struct StepContext {
  TrainingTask& task;
  Communicator& comm;
  Device& device;
  const JobSpec& spec;
  int64_t stepsDone;             // The step count at the start of the generation.
  std::vector<int> hostIndices;  // The index of each rank's host.
  Residuals& residuals;
  Telemetry& telemetry;
  PhaseTimer& timer;
  std::function<bool()> isReconfigureRequested;
  StallWatchdog* watchdog = nullptr;

  int64_t getTotalSteps() const { return spec.training.totalSteps(task.epoch().steps); }

  ShardSpec getShardSpec() const {
    if (spec.sync.shardsOptimizer()) return {.shard = comm.rank(), .shards = comm.size()};
    const int stages = std::min(spec.pipelineStages, comm.size());
    const bool isIdle = comm.rank() >= comm.size() / stages * stages;
    return {isIdle ? stages : comm.rank() % stages, stages};
  }
};

}  // namespace lockstep
