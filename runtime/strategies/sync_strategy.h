#pragma once

#include "strategies/micro_batch_runner.h"
#include "strategies/rank_state.h"

namespace lockstep {

// A step that the device has completed on this rank.
struct CompletedStep {
  StepHeader header;
  size_t localSampleCount = 0;
  double unixSeconds = 0;
};

// The strategy-specific part of a training step. StepDriver calls it, and implements the logic that
// all strategies share. A SyncStrategy lives for one generation (a fixed set of workers), and its
// methods may throw PeerLost.
//
// Up to Device::slotCount() steps are in flight, each with its own `slot` of pinned memory. For
// each step, the driver calls prepareStep, then calls enqueueStep or replays a CUDA graph captured
// from it, and calls collectStep once the device has completed the step.
class SyncStrategy {
 public:
  virtual ~SyncStrategy() = default;

  // Does the host-side work of a step. `header` holds this rank's votes to reconfigure, rebalance
  // or checkpoint. Returns this rank's sample count, which is 0 on all pipeline stages but the
  // first.
  virtual size_t prepareStep(size_t slot, int64_t stepsDone, const StepHeader& header);
  // Enqueues the device-side work of a step. On NCCL it must include the communicator's abort
  // check, which detects an operation that a peer has aborted.
  virtual void enqueueStep() = 0;
  virtual ReduceResult collectStep(size_t slot) { return reducer_.release(slot); }
  // Returns the step's key in the CUDA graph cache. Steps with equal keys and slots must enqueue
  // the same work. All ranks return the same key.
  virtual size_t getGraphKey(int64_t stepsDone) const {
    return context_.task.getBatchSize(stepsDone);
  }

  // These two are called only with StrategyTraits::isLocalSgd. finishRound synchronizes the weights
  // after a round of local steps, and replaces each header in `steps` by its sum over all ranks.
  // rollBackRound restores the weights of the last synchronization.
  virtual void finishRound(int64_t /*stepsDoneBefore*/, std::span<CompletedStep> /*steps*/) {}
  virtual void rollBackRound() {}

  // Call saveRankState with no step in flight, and loadRankState before the first step. The latter
  // ignores a member of `state` whose size differs from the expected size, since spec.resumeFrom
  // may name a job with other `sync` settings.
  virtual RankState saveRankState();
  virtual void loadRankState(const RankState& state);

  // Returns whether, after PeerLost, this rank still holds the state of its last collected step.
  virtual bool isStateValidAfterFailure() const { return true; }
  // Evaluates this rank's part of the validation set.
  virtual Evaluation validate();

  BatchPartition& partition() { return runner_.partition(); }
  float fixedPointLimit() const { return reducer_.fixedPointLimit(); }

 protected:
  // Selects the ranks that all-reduce the gradient, and the ranks that divide the global batch.
  enum class Topology : uint8_t {
    DataParallel,  // All ranks do both.
    LocalOnly,     // All ranks divide the batch, and the reducer only accumulates micro-batches.
    Pipeline,      // The replicas of this rank's stage do both.
  };

  SyncStrategy(const StepContext& context, Topology topology,
               const GradientReducerOptions& options);

  const StepContext& context() const { return context_; }
  Communicator& reducerComm() const { return subgroup_ ? *subgroup_ : context_.comm; }
  GradientReducer& reducer() { return reducer_; }
  MicroBatchRunner& runner() { return runner_; }
  std::vector<float> copyFromDevice(std::span<const float> values) const;
  // Returns false, and copies nothing, if the sizes differ.
  bool tryCopyToDevice(std::span<const float> values, std::span<float> destination) const;

 private:
  const StepContext& context_;
  std::unique_ptr<Communicator> subgroup_;  // Null with Topology::DataParallel.
  GradientReducer reducer_;
  MicroBatchRunner runner_;
};

// `gradientOffset` is the offset of the gradient in the buffer that is reduced.
ReduceAlgorithmOptions makeAlgorithmOptions(const StepContext& context, size_t gradientOffset);
GradientReducerOptions makeReducerOptions(const StepContext& context);

// A collective call: all ranks must make it. `context` must outlive the result.
std::unique_ptr<SyncStrategy> makeSyncStrategy(const StepContext& context);

// Each is defined in a file of its own.
std::unique_ptr<SyncStrategy> makeAllReduceStrategy(const StepContext& context);
std::unique_ptr<SyncStrategy> makeReduceScatterStrategy(const StepContext& context);
std::unique_ptr<SyncStrategy> makeAsyncStrategy(const StepContext& context);
std::unique_ptr<SyncStrategy> makeLocalSgdStrategy(const StepContext& context);
std::unique_ptr<SyncStrategy> makePipelineStrategy(const StepContext& context);

}  // namespace lockstep
