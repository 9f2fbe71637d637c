#pragma once

#include "data/sample_order.h"
#include "elastic/heartbeat_agent.h"
#include "python/loop_abi.h"
#include "python/script_collectives.h"
#include "strategies/state_manager.h"

namespace lockstep {

SampleOrder makeSampleOrder(const LoopSettings& settings);

// A PyTorch script's model, optimizer and data. Each method that needs them becomes a LoopEvent,
// which Python handles. The state is opaque bytes.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces, with a few defaults.
class TorchTask final : public TrainingTask, public StateManager {
 public:
  struct Dependencies {
    const LoopSettings& settings;
    LoopEvent& event;
    std::function<LoopResponse()> yieldEvent;  // Returns once Python has handled `event`.
    ScriptCollectives& collectives;
    HeartbeatAgent& heartbeatAgent;
  };

  TorchTask(Dependencies dependencies, const JobSpec& spec);

  // Returns this rank's micro-batches for the step that follows `stepsDone` steps, assuming that
  // the current BatchPartition still applies then. Call it during a LoadBatch event.
  std::vector<IndexRange> getMicroBatches(int64_t stepsDone) const;

  void completeSpec(JobSpec& spec) const override;

  GradientLayout getGradientLayout(ShardSpec shard) const override;
  size_t macsPerSample() const override { return 0; }
  std::span<float> weights() override;
  std::span<float> getOuterMomentum() override { return outerMomentum_; }
  std::vector<float> saveRankState() override;
  void loadRankState(std::span<const float> state) override;
  void resume(const JobSpec& spec, StatisticsReducer reduceStatistics) override;

  EpochSize epoch() const override;
  size_t getBatchSize(int64_t stepsDone) const override;
  void configurePartition(BatchPartition& partition) const override;

  void prepare(size_t /*slot*/, int64_t stepsDone, IndexRange /*localBatch*/) override {
    batchStepsDone_ = stepsDone;
  }
  void prepareUpdate(size_t /*slot*/, int64_t stepsDone) override { updateStepsDone_ = stepsDone; }
  void load(const MicroBatch& batch) override;
  void forward(const MicroBatch& /*batch*/) override {}
  void backward(const MicroBatch& batch, LossWeight weight, GradientReducer& reducer,
                WriteMode mode) override;
  void runEmptyBatch() override;
  void update(const ReducedGradient& gradient) override;
  bool areWeightsFinite(size_t /*slot*/) const override { return isGradientValid_; }
  float computeMeanLoss(LossSums sums) const override;

  size_t validationSampleCount() const override { return settings_.validationSampleCount; }
  Evaluation validate(IndexRange samples, const StageChannel& channel) override;

  Snapshot createInitialState() override;
  Snapshot readCheckpoint(const Path& file, int64_t step) override;
  void writeCheckpoint(const Path& file, int64_t step, const Snapshot& state,
                       const TensorBytes& rankTensors) const override;
  std::string writeModel(const Path& file, const Snapshot& state) override;
  void loadSnapshot(Snapshot state) override;
  bool syncState(Communicator& comm, const StateTransfer& transfer) override;
  Snapshot takeSnapshot(Communicator* comm) override;

 private:
  void emitEvent(LoopEventKind kind);
  // Like emitEvent, but Python may call ScriptCollectives::allGather, and may change
  // LoopSettings::totalSteps.
  void emitCollectiveEvent(LoopEventKind kind);
  void emitUpdate(const float* gradient);
  void loadState(const Snapshot& state, int64_t step, bool isFromCheckpoint);

  const LoopSettings& settings_;
  LoopEvent& event_;
  std::function<LoopResponse()> yieldEvent_;
  ScriptCollectives& collectives_;
  HeartbeatAgent& heartbeatAgent_;

  SyncSpec sync_;
  Communicator* comm_ = nullptr;                       // Set by syncState, after each rendezvous.
  mutable const BatchPartition* partition_ = nullptr;  // The current step's.
  std::vector<float> reducedGradient_;
  std::vector<float> outerMomentum_;
  float* weights_ = nullptr;
  bool isGradientValid_ = true;
  int64_t batchStepsDone_ = 0;
  int64_t updateStepsDone_ = 0;
};

}  // namespace lockstep
