// Pipeline parallelism with the 1F1B schedule. Consecutive ranks hold consecutive stages of the
// model, and each further group of ranks is a data-parallel replica. The remaining ranks are idle.
// No stage applies its update until an all-reduce of the StepHeader over all ranks has succeeded.

#include "strategies/sync_strategy.h"

namespace lockstep {
namespace {

GradientReducerOptions makePipelineOptions(const StepContext& context) {
  GradientReducerOptions options = makeReducerOptions(context);
  options.headerComm = &context.comm;
  // The abort check on context.comm also covers the collectives among a stage's replicas.
  options.buffer.checksAbort = false;
  return options;
}

class PipelineStrategy final : public SyncStrategy {
 public:
  explicit PipelineStrategy(const StepContext& stepContext)
      : SyncStrategy(stepContext, Topology::Pipeline, makePipelineOptions(stepContext)),
        shard_(stepContext.getShardSpec()),
        idleSumsOfSquares_(stepContext.device,
                           std::tuple_size_v<decltype(StepScalars::sumsOfSquares)>) {}

  size_t prepareStep(size_t slot, int64_t stepsDone, const StepHeader& header) override {
    if (isIdle()) {
      reducer().prepare(slot, header);
      return 0;
    }
    const size_t sampleCount = SyncStrategy::prepareStep(slot, stepsDone, header);
    return shard_.stage == 0 ? sampleCount : 0;
  }

  void enqueueStep() override {
    reducer().begin(context().spec.sync.overlap);
    runner().microBatches().empty() ? reducer().contributeZeros() : runSchedule();
    context().timer.recordPhase(StepPhase::Compute);
    ReducedGradient gradient = reducer().finish();
    gradient.isCorrupt = context().comm.corruptFlag();
    if (context().spec.training.clipNorm == 0) {
      context().comm.enqueueAbortCheck();
    } else if (isIdle()) {
      allReduceSumsOfSquares(idleSumsOfSquares_.span());
    } else {
      gradient.beforeUpdate = [this](std::span<double> sumsOfSquares) {
        allReduceSumsOfSquares(sumsOfSquares);
      };
    }
    context().timer.recordPhase(StepPhase::Wait);
    if (!isIdle()) context().task.update(gradient);
    context().timer.recordPhase(StepPhase::Update);
  }

  Evaluation validate() override {
    if (isIdle()) return {};
    // The task reuses its host buffers for each batch, so each transfer must complete.
    const auto receiveInput = [this](TypedSpan input) {
      sendRecv(kPrevious, {}, input);
      context().comm.synchronize();
    };
    const auto sendOutput = [this](TypedSpan output) {
      sendRecv(kNext, output, {});
      context().comm.waitForCommStream();
      context().comm.synchronize();
    };
    const Communicator& replicas = reducerComm();
    return context().task.validate(
        getEvenRange(context().task.validationSampleCount(), replicas.rank(), replicas.size()),
        {receiveInput, sendOutput});
  }

 private:
  static constexpr int kPrevious = -1;
  static constexpr int kNext = 1;

  bool isIdle() const { return shard_.stage == shard_.stages; }

  // Transfers to and from the neighboring stage in `direction`, if there is one.
  void sendRecv(int direction, TypedSpan outgoing, TypedSpan incoming) {
    const int stage = shard_.stage + direction;
    if (stage < 0 || stage == shard_.stages || outgoing.count + incoming.count == 0) return;
    Communicator& comm = context().comm;
    // On NCCL, a send without a receive overlaps compute. Before `outgoing` is written again, the
    // schedule always runs a receive or the step's final all-reduce, which are ordered after the
    // send.
    const bool overlaps = comm.isStreamOrdered() && incoming.count == 0;
    const int peer = comm.rank() + direction;
    context().timer.recordPhase(StepPhase::Compute);
    comm.exchange(outgoing, peer, incoming, peer, overlaps ? Stream::Comm : Stream::Compute);
    context().timer.recordPhase(StepPhase::Wait);
  }

  void runSchedule() {
    TrainingTask& task = context().task;
    const std::span<const IndexRange> ranges = runner().microBatches();
    const size_t warmupCount = std::min<size_t>(shard_.stages - 1 - shard_.stage, ranges.size());
    const auto getBatch = [&](size_t i) { return MicroBatch{ranges[i], i % (warmupCount + 1)}; };
    const auto getIo = [&](size_t i) {
      return i < ranges.size() ? task.getStageIo(getBatch(i)) : StageIo();
    };
    const auto runForward = [&](size_t i) {
      if (i >= ranges.size()) return;
      task.load(getBatch(i));
      context().timer.recordPhase(StepPhase::Data);
      task.forward(getBatch(i));
    };

    for (size_t i = 0; i < warmupCount; ++i) {
      sendRecv(kPrevious, {}, getIo(i).input);
      runForward(i);
      sendRecv(kNext, getIo(i).output, {});
    }
    sendRecv(kPrevious, {}, getIo(warmupCount).input);
    for (size_t i = 0; i < ranges.size(); ++i) {
      runForward(warmupCount + i);
      sendRecv(kNext, getIo(warmupCount + i).output, getIo(i).outputGradient);
      const WriteMode mode = reducer().beginMicroBatch(/*isLast=*/i + 1 == ranges.size());
      task.backward(getBatch(i), runner().lossWeight(), reducer(), mode);
      sendRecv(kPrevious, getIo(i).inputGradient, getIo(warmupCount + i + 1).input);
    }
  }

  // Sums the gradient's squares over the stages, with one replica of each contributing.
  void allReduceSumsOfSquares(std::span<double> sumsOfSquares) {
    if (isIdle() || reducerComm().rank() != 0) {
      context().device.fillZero(sumsOfSquares.data(), sumsOfSquares.size_bytes());
    }
    context().comm.allReduce(sumsOfSquares, Reduction::Sum, Stream::Compute);
    context().comm.enqueueAbortCheck();
  }

  ShardSpec shard_;
  DeviceArray<double> idleSumsOfSquares_;  // An idle rank's operand of allReduceSumsOfSquares.
};

}  // namespace

std::unique_ptr<SyncStrategy> makePipelineStrategy(const StepContext& context) {
  return std::make_unique<PipelineStrategy>(context);
}

}  // namespace lockstep
