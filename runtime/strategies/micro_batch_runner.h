#pragma once

#include "elastic/batch_partition.h"
#include "strategies/step_context.h"

namespace lockstep {

// The gradient-accumulation loop: runs forward and backward on this rank's local batch.
class MicroBatchRunner {
 public:
  // The ranks of `replicas` divide the global batch.
  MicroBatchRunner(const StepContext& context, const Communicator& replicas);

  // Selects and prepares this rank's micro-batches on the host. Returns the local batch size.
  // `slot` selects the pinned memory of one in-flight step (see Device::slotCount).
  size_t prepare(size_t slot, int64_t stepsDone);
  // Enqueues forward and backward for each micro-batch. It does not call GradientReducer::finish.
  void run(GradientReducer& reducer);

  std::span<const IndexRange> microBatches() const { return microBatches_; }
  LossWeight lossWeight() const { return lossWeight_; }
  BatchPartition& partition() { return partition_; }

 private:
  const StepContext& context_;
  const Communicator& replicas_;
  bool hasSyncBatchNorm_;
  BatchPartition partition_;
  std::vector<IndexRange> microBatches_;
  LossWeight lossWeight_{};
  bool overlap_ = false;
};

}  // namespace lockstep
