// A step's gradient is all-reduced while the next step's is computed, on weights that are therefore
// one step stale. Without spec.command, even the last step computes a next gradient, in case the
// job is extended. After a rendezvous, if no RankState holds that pending gradient, it is computed
// on the current weights, and so is not stale.

#include "strategies/sync_strategy.h"

namespace lockstep {
namespace {

// The gradient is complete before its all-reduce starts, so it is one bucket.
GradientBufferOptions makeInFlightOptions(const StepContext& context) {
  GradientBufferOptions options = makeReducerOptions(context).buffer;
  options.bucketBoundaries.clear();
  options.allowsZeroCopy = false;
  return options;
}

class AsyncStrategy final : public SyncStrategy {
 public:
  explicit AsyncStrategy(const StepContext& stepContext)
      : SyncStrategy(stepContext, Topology::LocalOnly, makeReducerOptions(stepContext)),
        headers_(stepContext.device, stepContext.device.slotCount()),
        inFlight_(stepContext.comm, stepContext.device, makeInFlightOptions(stepContext)) {}

  size_t prepareStep(size_t slot, int64_t stepsDone, const StepHeader& header) override {
    if (!hasPendingGradient_) computeFirstGradient(slot);
    slot_ = slot;
    headers_[slot].local = header;
    hasNextGradient_ = computesNextGradient(stepsDone);
    if (hasNextGradient_) {
      return std::exchange(nextSampleCount_, SyncStrategy::prepareStep(slot, stepsDone + 1, {}));
    }
    reducer().prepare(slot, {});
    context().task.prepare(slot, stepsDone, {});  // Only selects `slot` for the update.
    return nextSampleCount_;
  }

  size_t getGraphKey(int64_t stepsDone) const override {
    return computesNextGradient(stepsDone) ? SyncStrategy::getGraphKey(stepsDone + 1) : 0;
  }

  void enqueueStep() override {
    Device& device = context().device;
    const TypedSpan buffer = inFlight_.data();
    // `buffer` already holds the gradient and its LossSums, so copy only the rest of the
    // StepHeader, which is the votes.
    inFlight_.beginStep();
    device.copyToDeviceAsync(asWritableBytes(headers_[slot_].local).subspan(sizeof(LossSums)),
                             buffer.data + sizeof(LossSums));
    inFlight_.startBucket();
    if (hasNextGradient_) runner().run(reducer());

    inFlight_.finishReduce();
    context().timer.recordPhase(StepPhase::Wait);
    device.copyToHostAsync(buffer.data, asWritableBytes(headers_[slot_].reduced));
    GradientSegment gradient{.first = buffer[{kHeaderElements, buffer.count}]};
    context().task.update({{&gradient, 1}, context().comm.corruptFlag()});
    if (hasNextGradient_) copyGradientToInFlight();
    context().timer.recordPhase(StepPhase::Update);
  }

  ReduceResult collectStep(size_t slot) override {
    reducer().release(slot);
    inFlight_.release();
    return {headers_[slot].reduced};
  }

  RankState saveRankState() override {
    RankState state = SyncStrategy::saveRankState();
    if (!hasPendingGradient_ || !hasNextGradient_) return state;
    state.pendingGradient = copyFromDevice(getInFlightValues());
    state.sampleCounts = {static_cast<float>(nextSampleCount_)};
    return state;
  }

  void loadRankState(const RankState& state) override {
    SyncStrategy::loadRankState(state);
    hasPendingGradient_ = tryCopyToDevice(state.pendingGradient, getInFlightValues());
    if (hasPendingGradient_) nextSampleCount_ = static_cast<size_t>(state.sampleCounts.at(0));
  }

 private:
  struct Headers {
    StepHeader local;
    StepHeader reduced;
  };

  // A script's loop must not see a batch after its last step.
  bool computesNextGradient(int64_t stepsDone) const {
    return !context().spec.isCommand() || stepsDone + 1 != context().getTotalSteps();
  }

  void computeFirstGradient(size_t slot) {
    nextSampleCount_ = SyncStrategy::prepareStep(slot, context().stepsDone, {});
    runner().run(reducer());
    copyGradientToInFlight();
    context().comm.synchronize();  // The first step reuses the slot.
    reducer().release(slot);
    hasPendingGradient_ = true;
  }

  std::span<float> getInFlightValues() const {
    return {reinterpret_cast<float*>(inFlight_.data().data), inFlight_.data().count};
  }

  void copyGradientToInFlight() {
    copyOnDevice(context().device, std::as_bytes(reducer().localBuffer()), inFlight_.data().data);
  }

  PinnedArray<Headers> headers_;  // By slot.
  GradientBuffer inFlight_;
  size_t slot_ = 0;
  bool hasNextGradient_ = true;      // Whether this step computes the next step's gradient.
  bool hasPendingGradient_ = false;  // Whether inFlight_ holds the next step's gradient.
  size_t nextSampleCount_ = 0;       // The local batch size of the most recently prepared gradient.
};

}  // namespace

std::unique_ptr<SyncStrategy> makeAsyncStrategy(const StepContext& context) {
  return std::make_unique<AsyncStrategy>(context);
}

}  // namespace lockstep
