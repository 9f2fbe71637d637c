#include "strategies/sync_strategy.h"

#include <set>

namespace lockstep {
namespace {

// A hierarchical reduction sends fewer bytes between hosts if some host has several ranks. NCCL and
// MPI choose such algorithms themselves.
bool shouldReduceHierarchically(const StepContext& context) {
  const SyncSpec& sync = context.spec.sync;
  const size_t hostCount = std::set(std::from_range, context.hostIndices).size();
  if (hostCount == 1 || hostCount == context.hostIndices.size()) return false;
  if (context.comm.backend() != BackendKind::Gloo || context.spec.isSharded()) return false;
  return sync.strategy == StrategyKind::Hierarchical ||
         (sync.strategy == StrategyKind::Auto && !sync.usesGloo());
}

std::unique_ptr<Communicator> splitByStage(const StepContext& context, bool isPipeline) {
  const ShardSpec shard = context.getShardSpec();
  return context.comm.split(isPipeline && shard.stage < shard.stages ? shard.stage
                                                                     : context.comm.rank());
}

}  // namespace

SyncStrategy::SyncStrategy(const StepContext& context, Topology topology,
                           const GradientReducerOptions& options)
    : context_(context),
      subgroup_(topology == Topology::DataParallel
                    ? nullptr
                    : splitByStage(context, topology == Topology::Pipeline)),
      reducer_(reducerComm(), context.device, options),
      runner_(context, topology == Topology::Pipeline ? *subgroup_ : context.comm) {}

size_t SyncStrategy::prepareStep(size_t slot, int64_t stepsDone, const StepHeader& header) {
  reducer_.prepare(slot, header);
  return runner_.prepare(slot, stepsDone);
}

RankState SyncStrategy::saveRankState() {
  return {.residual = context_.residuals.current,
          .warmStart = context_.residuals.warmStart,
          .taskState = context_.task.saveRankState()};
}

void SyncStrategy::loadRankState(const RankState& state) {
  Residuals& residuals = context_.residuals;
  if (state.residual.size() == residuals.current.size()) residuals.current = state.residual;
  if (state.warmStart.size() == residuals.warmStart.size()) residuals.warmStart = state.warmStart;
  if (!state.taskState.empty()) context_.task.loadRankState(state.taskState);
}

std::vector<float> SyncStrategy::copyFromDevice(std::span<const float> values) const {
  std::vector<float> copy(values.size());
  if (!copy.empty())
    context_.device.copyToHost(values.data(), std::as_writable_bytes(std::span(copy)));
  return copy;
}

bool SyncStrategy::tryCopyToDevice(std::span<const float> values,
                                   std::span<float> destination) const {
  if (values.size() != destination.size()) return false;
  if (!values.empty()) context_.device.copyToDevice(std::as_bytes(values), destination.data());
  return true;
}

Evaluation SyncStrategy::validate() {
  const Communicator& comm = context_.comm;
  return context_.task.validate(
      getEvenRange(context_.task.validationSampleCount(), comm.rank(), comm.size()), {});
}

ReduceAlgorithmOptions makeAlgorithmOptions(const StepContext& context, size_t gradientOffset) {
  GradientLayout layout = context.task.getGradientLayout(context.getShardSpec());
  if (context.residuals.parameters != layout.parameters) context.residuals = {layout.parameters};
  for (GradientTensor& tensor : layout.tensors) {
    tensor.range = {gradientOffset + tensor.range.begin, gradientOffset + tensor.range.end};
  }
  const int64_t stepsPerRound = context.spec.sync.isLocalSgd() ? context.spec.sync.every : 1;
  return {
      .hostIndices = shouldReduceHierarchically(context) ? context.hostIndices : std::vector<int>(),
      .compression = context.spec.sync.compression,
      .tensors = std::move(layout.tensors),
      .residuals = &context.residuals,
      .firstRound = static_cast<uint64_t>(context.stepsDone / stepsPerRound),
      .telemetry = &context.telemetry};
}

GradientReducerOptions makeReducerOptions(const StepContext& context) {
  const GradientLayout layout = context.task.getGradientLayout(context.getShardSpec());
  const TrainingSpec& training = context.spec.training;
  return {.buffer = {.gradientCount = layout.parameters.size(),
                     .bucketBoundaries = layout.bucketBoundaries,
                     .bucketBytes = static_cast<size_t>(context.spec.sync.bucketSizeMb * (1 << 20)),
                     .algorithm = makeAlgorithmOptions(context, kHeaderElements)},
          .maxFixedPointTerms = training.reproducible
                                    ? ceilDiv(training.globalBatchSize, training.microBatchSize)
                                    : 0};
}

std::unique_ptr<SyncStrategy> makeSyncStrategy(const StepContext& context) {
  const SyncSpec& sync = context.spec.sync;
  if (context.spec.pipelineStages > 1) return makePipelineStrategy(context);
  if (sync.shardsOptimizer()) return makeReduceScatterStrategy(context);
  if (sync.isAsync()) return makeAsyncStrategy(context);
  if (sync.isLocalSgd()) return makeLocalSgdStrategy(context);
  return makeAllReduceStrategy(context);
}

}  // namespace lockstep
