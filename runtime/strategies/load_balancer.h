#pragma once

#include "elastic/batch_partition.h"
#include "strategies/step_context.h"

namespace lockstep {

// Implements sync.balance: resizes the local batches by how long each rank has been busy.
class LoadBalancer {
 public:
  explicit LoadBalancer(const StepContext& context) : context_(context) { beginWindow(); }

  // Returns whether this rank votes to rebalance, which only rank 0 does, once per measurement
  // window. Call it once per step.
  bool shouldVote();
  // A collective call. Returns false if `partition` is unchanged.
  bool rebalance(BatchPartition& partition);

 private:
  double getBusySeconds() const;
  void beginWindow();

  const StepContext& context_;
  TimePoint windowStartTime_;
  double busySecondsBefore_ = 0;
  int stepCount_ = 0;
  bool hasVoted_ = false;
};

}  // namespace lockstep
