#pragma once

#include "base/synchronized.h"
#include "elastic/static_process_group.h"
#include "library/rank_zero_store.h"
#include "lockstep/process_group.h"

namespace lockstep {

struct ProcessGroup::State {
  explicit State(const Options& options);

  // Calls `operation` with `communicator`, and adds its bytes and time to `statistics`. It is
  // thread-safe.
  void runWithTelemetry(Communicator& communicator,
                        const std::function<void(Communicator&)>& operation);
  // Calls `operation` with the group's communicator, and updates `statistics` unless the group has
  // only one rank.
  void runOperation(const std::function<void(Communicator&)>& operation);

  RankZeroStore store;
  StaticProcessGroup group;
  Synchronized<Statistics> statistics;
};

}  // namespace lockstep
