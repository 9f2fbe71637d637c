#pragma once

#include "elastic/batch_partition.h"
#include "formats/safetensors.h"
#include "protocol/messages.h"
#include "reducer/gradient_reducer.h"

namespace lockstep {

// A rank's pipeline stage and optimizer shard, which determine the state that it holds.
struct ShardSpec {
  int stage = 0;  // It equals `stages` on an idle rank, which has no pipeline stage.
  int stages = 1;
  int shard = 0;  // The index of the rank's shard of the optimizer state.
  int shards = 1;

  bool operator==(const ShardSpec&) const = default;
};

struct GradientLayout {
  // The shard's range of the model's parameters. The offsets below are relative to its start.
  IndexRange parameters;
  // The offsets, in ascending order, from which backward() can mark the gradient as ready.
  std::vector<size_t> bucketBoundaries;
  std::vector<GradientTensor> tensors;
  bool hasSyncBatchNorm = false;  // Whether forward and backward call the StatisticsReducer.
};

struct MicroBatch {
  IndexRange positions;  // The samples' indices in the global batch.
  size_t slotIndex = 0;  // A pipeline stage has several micro-batches in flight.
};

struct LossWeight {
  float perSample;          // Multiplies each sample's loss.
  float gradientScale = 1;  // Multiplies the gradient, but not the reported loss.
};

// A micro-batch's activations and gradients at the boundaries of a stage, in device memory.
struct StageIo {
  TypedSpan input;
  TypedSpan output;
  TypedSpan outputGradient;
  TypedSpan inputGradient;
};

// Moves a validation batch from stage to stage.
struct StageChannel {
  std::function<void(TypedSpan)> receiveInput;
  std::function<void(TypedSpan)> sendOutput;
};

// All-reduces BatchNorm statistics, in device memory, over the replicas. The result must be ordered
// before all later work on the compute stream.
using StatisticsReducer = std::function<void(std::span<double>)>;

struct Evaluation {
  // These two are sums over samples.
  double loss = 0;
  double accuracy = 0;
  // A binary classifier's score and label of each sample, from index `first` on. A higher score
  // predicts the label 1.
  size_t first = 0;
  std::vector<float> scores;
  std::vector<float> labels;
};

// A model with its optimizer and its data. Within a step, only update() changes the training state
// (the weights and the optimizer state).
class TrainingTask {
 public:
  virtual ~TrainingTask() = default;

  // Sets the fields of `spec` that the task determines and the manifest omits.
  virtual void completeSpec(JobSpec& /*spec*/) const {}

  virtual GradientLayout getGradientLayout(ShardSpec shard) const = 0;
  virtual size_t macsPerSample() const = 0;
  // Returns this rank's fp32 weights, in device memory, with the same layout as the gradient.
  virtual std::span<float> weights() = 0;
  // Returns DiLoCo's outer momentum, in device memory, with the same size as weights().
  virtual std::span<float> getOuterMomentum() = 0;
  // Returns the optimizer's moments in device memory, or nothing if the task does not expose them.
  virtual std::span<float> getOptimizerState() { return {}; }
  // These two save and load any other state that differs between ranks, as opaque 4-byte words.
  virtual std::vector<float> saveRankState() { return {}; }
  virtual void loadRankState(std::span<const float> /*state*/) {}
  // Enqueues the update of data derived from weights(), such as their bf16 copy. Call it after
  // changing weights() by any means other than update(). It may be captured in a CUDA graph.
  virtual void refreshWeights() {}
  // Called whenever the training state or a mutable field of the spec may have changed.
  virtual void resume(const JobSpec& spec, StatisticsReducer reduceStatistics) = 0;

  virtual EpochSize epoch() const = 0;
  virtual size_t getBatchSize(int64_t stepsDone) const = 0;
  // Called before each step, so that the task can override the spec's micro-batch boundaries.
  virtual void configurePartition(BatchPartition& /*partition*/) const {}

  // These two do the host-side work of a step, in either order. The methods below enqueue the
  // device-side work, which may be captured in a CUDA graph and replayed for any step with the same
  // `slot` (see Device::slotCount) and `localBatch`.
  virtual void prepare(size_t slot, int64_t stepsDone, IndexRange localBatch) = 0;
  virtual void prepareUpdate(size_t slot, int64_t stepsDone) = 0;

  // For each micro-batch, call load, forward and backward in that order.
  virtual void load(const MicroBatch& batch) = 0;
  virtual void forward(const MicroBatch& batch) = 0;
  virtual void backward(const MicroBatch& batch, LossWeight weight, GradientReducer& reducer,
                        WriteMode mode) = 0;
  virtual StageIo getStageIo(const MicroBatch& /*batch*/) const { return {}; }
  // Called instead of load, forward and backward on a rank whose local batch is empty.
  virtual void runEmptyBatch() {}
  virtual void update(const ReducedGradient& gradient) = 0;
  // Call it once the device has completed the step in `slot`.
  virtual bool areWeightsFinite(size_t slot) const = 0;

  // `sums` is what backward added to GradientReducer::lossSums(), summed over all ranks.
  virtual float computeMeanLoss(LossSums sums) const { return sums.loss; }

  // Called after the last step. Throws InputError if the data has changed since it was checked.
  virtual void verifyInputs() const {}
  virtual size_t validationSampleCount() const { return 0; }
  virtual bool hasAccuracy() const { return false; }
  virtual bool isBinaryClassifier() const { return false; }
  virtual Evaluation validate(IndexRange /*samples*/, const StageChannel& /*channel*/) {
    return {};
  }
};

}  // namespace lockstep
