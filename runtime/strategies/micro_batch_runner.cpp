#include "strategies/micro_batch_runner.h"

namespace lockstep {

MicroBatchRunner::MicroBatchRunner(const StepContext& context, const Communicator& replicas)
    : context_(context),
      replicas_(replicas),
      hasSyncBatchNorm_(context.task.getGradientLayout(context.getShardSpec()).hasSyncBatchNorm),
      partition_(replicas.size(), context.spec.training.microBatchSize,
                 context.spec.training.reproducible) {}

size_t MicroBatchRunner::prepare(size_t slot, int64_t stepsDone) {
  const size_t batchSize = context_.task.getBatchSize(stepsDone);
  context_.task.configurePartition(partition_);
  partition_.getMicroBatches(batchSize, replicas_.rank(), microBatches_);
  const IndexRange localBatch =
      microBatches_.empty() ? IndexRange()
                            : IndexRange{microBatches_.front().begin, microBatches_.back().end};
  context_.task.prepare(slot, stepsDone, localBatch);

  const SyncSpec& sync = context_.spec.sync;
  lossWeight_ = {1 / static_cast<float>(batchSize)};
  if (localBatch.size() > 0 && (sync.isLocalSgd() || sync.aggregation != "weighted")) {
    const bool isAveraged = !sync.isLocalSgd() && sync.aggregation == "average";
    const size_t averagedRankCount = isAveraged ? partition_.countNonEmptyRanks(batchSize) : 1;
    lossWeight_.gradientScale =
        static_cast<float>(batchSize) / static_cast<float>(localBatch.size() * averagedRankCount);
  }

  // With SyncBatchNorm, overlap is disabled if any rank may have an empty local batch: that rank
  // would issue its bucket and BatchNorm all-reduces in a different order from its peers.
  // SyncBatchNorm with `reproducible` uses one micro-batch, so all ranks but one are empty.
  const auto mayHaveEmptyBatch = [&] {
    return context_.spec.training.reproducible ||
           std::cmp_less(partition_.countNonEmptyRanks(batchSize), replicas_.size());
  };
  overlap_ = sync.overlap && !(hasSyncBatchNorm_ && mayHaveEmptyBatch());
  context_.timer.recordPhase(StepPhase::Data);
  return localBatch.size();
}

void MicroBatchRunner::run(GradientReducer& reducer) {
  TrainingTask& task = context_.task;
  PhaseTimer& timer = context_.timer;
  const auto beginReduction = [&] {
    timer.recordPhase(StepPhase::Compute);
    reducer.begin(overlap_);
    timer.recordPhase(StepPhase::Wait);
  };
  for (size_t i = 0; i < microBatches_.size(); ++i) {
    const MicroBatch batch{microBatches_[i]};
    task.load(batch);
    timer.recordPhase(StepPhase::Data);
    task.forward(batch);
    // beginReduction waits until peers have read the previous step's gradient, so call it only
    // after forward.
    if (i == 0) beginReduction();
    const WriteMode mode = reducer.beginMicroBatch(/*isLast=*/i + 1 == microBatches_.size());
    task.backward(batch, lossWeight_, reducer, mode);
    timer.recordPhase(StepPhase::Compute);
  }
  if (microBatches_.empty()) {
    task.runEmptyBatch();
    beginReduction();
    reducer.contributeZeros();
  }
  reducer.waitForBackward();
  timer.recordPhase(StepPhase::Compute);
}

}  // namespace lockstep
