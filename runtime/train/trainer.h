#pragma once

#include "data/dataset.h"
#include "device/host_staging_buffer.h"
#include "nn/executor.h"
#include "optim/optimizer.h"
#include "strategies/flat_state_manager.h"
#include "train/input_files.h"
#include "train/training_plan.h"

namespace lockstep {

// The TrainingTask of a job whose model is defined by spec.model, and not by a user's script.
class Trainer final : public TrainingTask, public FlatState {
 public:
  // Reads and checks the data. Throws an InputError. `inputFiles` must outlive the trainer, which
  // checks them after each read.
  Trainer(const JobSpec& spec, Device& device, const StoredPreprocessing& stored = {},
          InputFiles* inputFiles = nullptr);

  const ModelMetadata& metadata() const { return metadata_; }

  std::vector<TensorDescriptor> modelDescriptors() const override {
    return plan_.network.getAllDescriptors();
  }
  std::vector<TensorDescriptor> stateDescriptors() const override {
    return plan_.stateDescriptors();
  }
  ModelDescription describeModel() const override;
  void initializeState(std::span<float> full) const override;
  std::vector<ShardRange> getShardRanges(ShardSpec shard) const override;
  std::span<float> allocateShard(ShardSpec shard) override;

  GradientLayout getGradientLayout(ShardSpec shard) const override;
  size_t macsPerSample() const override { return plan_.network.macsPerSample(); }
  std::span<float> weights() override { return optimizer_->weights(); }
  std::span<float> getOuterMomentum() override { return optimizer_->auxState(); }
  std::span<float> getOptimizerState() override {
    return optimizer_->state().subspan(weights().size() + optimizer_->auxState().size());
  }
  void refreshWeights() override { optimizer_->refreshBf16Weights(); }
  void resume(const JobSpec& spec, StatisticsReducer reduceStatistics) override;

  EpochSize epoch() const override;
  size_t getBatchSize(int64_t stepsDone) const override;

  void prepare(size_t slot, int64_t stepsDone, IndexRange localBatch) override;
  void prepareUpdate(size_t slot, int64_t stepsDone) override;
  void load(const MicroBatch& batch) override;
  void forward(const MicroBatch& batch) override;
  void backward(const MicroBatch& batch, LossWeight weight, GradientReducer& reducer,
                WriteMode mode) override;
  StageIo getStageIo(const MicroBatch& batch) const override;
  void runEmptyBatch() override;
  void update(const ReducedGradient& gradient) override;
  bool areWeightsFinite(size_t slot) const override { return optimizer_->areWeightsFinite(slot); }

  void verifyInputs() const override;
  size_t validationSampleCount() const override { return plan_.validationSampleCount; }
  bool hasAccuracy() const override { return plan_.loss != LossKind::MeanSquaredError; }
  bool isBinaryClassifier() const override;
  Evaluation validate(IndexRange samples, const StageChannel& channel) override;

  // Does the work of backward(), with plain device memory in place of a GradientReducer.
  void backwardInto(const MicroBatch& batch, LossWeight weight, LossSums* lossSums, float* gradient,
                    WriteMode mode, const Executor::ReadyCallback& onReady = nullptr);

 private:
  struct MicroBatchSlot {
    Executor executor;
    Device::Memory targets;
  };

  DType getTargetType() const {
    return plan_.loss == LossKind::CrossEntropy ? DType::I32 : DType::F32;
  }
  bool isFirstStage() const { return nodes_.begin == 0; }
  bool isLastStage() const { return nodes_.end == plan_.network.nodes().size(); }
  void checkInputFiles(std::string_view fieldPrefix) const;
  Dataset readDataset(const DataSource& source, const JobSpec& spec);
  void allocateMicroBatchSlots(size_t capacity);
  void gatherBatch(const Dataset& dataset, IndexRange positions, const MicroBatchSlot& slot) const;
  TensorView viewTargets(const MicroBatchSlot& slot, size_t sampleCount) const;
  void collectScores(size_t sampleCount, Evaluation& evaluation);

  Device& device_;
  InputFiles* inputFiles_;
  std::string weightsFile_;
  TrainingPlan plan_;
  ModelMetadata metadata_;
  Dataset train_;
  std::optional<Dataset> validation_;  // Empty if the validation rows are a fraction of train_.

  // These belong to the shard that this rank holds.
  ShardSpec shard_;
  IndexRange nodes_;
  std::optional<Optimizer> optimizer_;
  std::vector<MicroBatchSlot> microBatchSlots_;

  bool usesRng_;
  PinnedArray<uint64_t> slotSeeds_;  // The RNG seed of each step in flight.
  DeviceArray<uint64_t> rngSeed_;
  HostStagingBuffer staging_;
  StatisticsReducer reduceStatistics_;

  // These describe the current step.
  size_t slot_ = 0;
  IndexRange localBatch_;
  size_t globalSampleCount_ = 0;
  std::vector<size_t> samples_;  // The dataset rows of the local batch.
};

}  // namespace lockstep
