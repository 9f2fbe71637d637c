#include "strategies/step_driver.h"

#include <cmath>

#include "base/error.h"

namespace lockstep {

StepDriver::StepDriver(const StepContext& context)
    : context_(context),
      comm_(context.comm),
      gpu_(context.device.accelerator()),
      strategy_(makeSyncStrategy(context)),
      balancer_(context),
      slots_(context.device.slotCount()),
      isCorrupt_(context.device, slots_.size()),
      launchedCount_(context.stepsDone),
      collectedCount_(context.stepsDone) {
  if (gpu_ == nullptr) return;
  for (Slot& slot : slots_) slot.completed = gpu_->makeEvent();
}

// Abort first: freeing device memory synchronizes with the device, which may be blocked in a
// collective.
StepDriver::~StepDriver() {
  if (isLaunching_ || launchedCount_ > collectedCount_) abortAndWait();
}

void StepDriver::abortAndWait() {
  if (context_.watchdog != nullptr) context_.watchdog->disarm();  // The abort has its own timeout.
  comm_.abort();
  // NCCL's abort completes only once the graphs are destroyed.
  comm_.runWithAbortTimeout([this] { capturedSteps_.clear(); });
  comm_.abortAndWait();
}

size_t StepDriver::getSlotIndex(int64_t stepsDone) const {
  return static_cast<size_t>(stepsDone) % slots_.size();
}

StepDriver::Outcome StepDriver::step(StepRequests localRequests) {
  if (context_.spec.sync.isLocalSgd()) return runLocalRound(localRequests);
  const int64_t totalSteps = context_.getTotalSteps();
  launchUpTo(std::min({totalSteps, reconfigureStep_.value_or(totalSteps),
                       checkpointStep_.value_or(totalSteps)}),
             localRequests);
  return commit(waitAndCollect());
}

std::optional<StepDriver::Outcome> StepDriver::drain() {
  if (launchedCount_ == collectedCount_) return std::nullopt;
  return commit(waitAndCollect());
}

std::optional<StepDriver::Outcome> StepDriver::recoverCompletedStep() {
  abortAndWait();
  if (context_.spec.sync.isLocalSgd()) {
    strategy_->rollBackRound();
    return std::nullopt;
  }
  if (launchedCount_ == collectedCount_) return std::nullopt;
  // On NCCL, abortAndWait has already synchronized with the device.
  if (!comm_.isStreamOrdered()) comm_.synchronize();
  return collect().transform([this](const CompletedStep& step) { return commit(step); });
}

StepDriver::Outcome StepDriver::runLocalRound(StepRequests localRequests) {
  const int64_t roundStart = collectedCount_;
  const int64_t roundEnd =
      std::min(roundUp(roundStart + 1, context_.spec.sync.every), context_.getTotalSteps());
  std::vector<CompletedStep> steps;
  while (collectedCount_ < roundEnd) {
    launchUpTo(roundEnd, {});
    steps.push_back(waitAndCollect());
  }
  steps.back().header.checkpointVotes = localRequests.checkpoint ? 1 : 0;
  strategy_->finishRound(roundStart, steps);
  results_.clear();
  for (const CompletedStep& step : steps) results_.push_back(makeStepResult(step));
  return {results_,
          {.reconfigure = steps.back().header.reconfigureVotes > 0,
           .checkpoint = steps.back().header.checkpointVotes > 0}};
}

void StepDriver::launchUpTo(int64_t stepLimit, StepRequests localRequests) {
  while (launchedCount_ < std::min(stepLimit, collectedCount_ + std::ssize(slots_))) {
    launch(localRequests);
  }
}

void StepDriver::launch(StepRequests localRequests) {
  if (context_.watchdog != nullptr) {
    context_.watchdog->arm(fromSeconds(context_.spec.sync.stallTimeoutSeconds));
  }
  comm_.throwIfFailed();
  isLaunching_ = true;
  if (rebalanceStep_ == launchedCount_ && balancer_.rebalance(strategy_->partition())) {
    capturedSteps_.clear();
  }
  const size_t slotIndex = getSlotIndex(launchedCount_);
  const StepHeader header{.reconfigureVotes = localRequests.reconfigure ? 1.0F : 0.0F,
                          .rebalanceVotes = balancer_.shouldVote() ? 1.0F : 0.0F,
                          .checkpointVotes = localRequests.checkpoint ? 1.0F : 0.0F};
  context_.task.prepareUpdate(slotIndex, launchedCount_);
  slots_[slotIndex].localSampleCount = strategy_->prepareStep(slotIndex, launchedCount_, header);
  if (gpu_ == nullptr) {
    strategy_->enqueueStep();
  } else {
    comm_.runWithAbortTimeout([this, slotIndex] {
      enqueueOrReplay(slotIndex);
      slots_[slotIndex].completed->record(Stream::Compute);
    });
  }
  ++launchedCount_;
  isLaunching_ = false;
}

// NCCL requires all ranks to capture the same steps, so the result depends only on values that are
// equal on all ranks.
bool StepDriver::isCapturable() const {
  // A CUDA graph takes memory for each captured call, and saves little once a step has many
  // micro-batches.
  constexpr size_t kMaxCapturedMicroBatches = 64;
  const JobSpec& spec = context_.spec;
  const auto replicaCount = static_cast<size_t>(comm_.size() / context_.getShardSpec().stages);
  const size_t microBatchCount =
      context_.task.getBatchSize(launchedCount_) / spec.training.microBatchSize / replicaCount;
  const bool staysOnDevice =
      comm_.size() == 1 || spec.sync.isLocalSgd() ||
      (comm_.isStreamOrdered() && getTraits(spec.sync.compression.method).runsOnGpu);
  return staysOnDevice && microBatchCount <= kMaxCapturedMicroBatches;
}

namespace {

// A capture can end cleanly only if Stream::Comm has joined the compute stream.
void joinStreamsOfFailedCapture(Accelerator& gpu) try {
  gpu.streamWait(Stream::Compute, Stream::Comm);
  gpu.streamWait(Stream::Comm, Stream::Compute);
} catch (const std::runtime_error&) {
  // The NCCL failure has already invalidated the capture. The caller rethrows that failure.
}

}  // namespace

// The first step with each slot and graph key runs eagerly, so that libraries allocate memory and
// open connections outside a graph capture. The second is captured, and later ones are replayed.
void StepDriver::enqueueOrReplay(size_t slotIndex) {
  Slot& slot = slots_[slotIndex];
  const std::pair key{slotIndex, strategy_->getGraphKey(launchedCount_)};
  if (!isCapturable() || capturedSteps_.try_emplace(key).second) {
    slot.profile = enqueueStep(slotIndex);
    return;
  }
  CapturedStep& captured = capturedSteps_.at(key);
  if (captured.graph == nullptr) {
    captured.graph = gpu_->captureGraph([&] {
      try {
        captured.profile = enqueueStep(slotIndex);
      } catch (const PeerLost&) {
        joinStreamsOfFailedCapture(*gpu_);
        throw;
      }
    });
  }
  slot.profile = captured.profile;
  captured.graph->launch();
}

StepDriver::ProfileEntries StepDriver::enqueueStep(size_t slotIndex) {
  if (!comm_.isStreamOrdered()) {
    strategy_->enqueueStep();
    return {};
  }
  return comm_.profiler()->recordStep(slotIndex, [&] {
    strategy_->enqueueStep();
    gpu_->copyToHostAsync(comm_.corruptFlag(), asWritableBytes(isCorrupt_[slotIndex]));
  });
}

CompletedStep StepDriver::waitAndCollect() {
  if (gpu_ != nullptr) comm_.waitForEvent(*slots_[getSlotIndex(collectedCount_)].completed);
  const std::optional<CompletedStep> step = collect();
  if (!step) throw PeerLost("a peer aborted an NCCL operation");
  return *step;
}

// Returns nullopt if Communicator::corruptFlag was set during the step, which means that a peer
// aborted an NCCL operation. The flag is never cleared, so later steps fail too.
std::optional<CompletedStep> StepDriver::collect() {
  const size_t slotIndex = getSlotIndex(collectedCount_);
  if (isCorrupt_[slotIndex] != 0) return std::nullopt;
  const Slot& slot = slots_[slotIndex];
  const ReduceResult result = strategy_->collectStep(slotIndex);
  if (const StreamProfiler* profiler = comm_.profiler()) {
    context_.timer.recordPhase(StepPhase::Wait, profiler->reportStep(slotIndex, slot.profile));
  }
  context_.timer.recordPhase(StepPhase::Compute);
  ++collectedCount_;
  checkFinite(result, slotIndex);
  return CompletedStep{result.header, slot.localSampleCount, getUnixSeconds()};
}

void StepDriver::checkFinite(const ReduceResult& result, size_t slotIndex) const {
  if (!result.isInRange) {
    throw Diverged(
        "the loss or a gradient is not finite at step {}, or exceeds {:g}, the fixed-point "
        "limit of a reproducible job; try a lower learningRate, or scale the data and labels down",
        collectedCount_, strategy_->fixedPointLimit());
  }
  const bool isLossFinite = std::isfinite(result.header.lossSums.loss);
  if (isLossFinite && context_.task.areWeightsFinite(slotIndex)) return;
  throw Diverged(
      "the {} is not finite at step {}; try a lower learningRate, a clipNorm or a smaller "
      "data.scale",
      isLossFinite ? "gradient or a weight" : "loss", collectedCount_);
}

StepDriver::Outcome StepDriver::commit(const CompletedStep& step) {
  results_.assign(1, makeStepResult(step));
  const int64_t effectiveStep = collectedCount_ - 1 + std::ssize(slots_);
  if (step.header.rebalanceVotes > 0) rebalanceStep_ = effectiveStep;
  if (step.header.reconfigureVotes > 0 && !reconfigureStep_) reconfigureStep_ = effectiveStep;
  if (step.header.checkpointVotes > 0 && !checkpointStep_) checkpointStep_ = effectiveStep;
  const StepRequests agreed{.reconfigure = reconfigureStep_ == collectedCount_,
                            .checkpoint = checkpointStep_ == collectedCount_};
  if (agreed.checkpoint) checkpointStep_.reset();
  return {results_, agreed};
}

StepResult StepDriver::makeStepResult(const CompletedStep& step) const {
  const float loss = context_.task.computeMeanLoss(step.header.lossSums);
  context_.telemetry.steps.add(1);
  context_.telemetry.loss.set(loss);
  context_.telemetry.samples.add(step.localSampleCount);
  return {step.unixSeconds, loss};
}

}  // namespace lockstep
