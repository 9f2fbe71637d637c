#include "python/torch_task.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "ops/gradient_reader.h"

namespace lockstep {
namespace {

// A snapshot is this header, the script's bytes padded to a multiple of 4, and any outer momentum.
struct SnapshotHeader {
  uint64_t scriptBytes;
  uint64_t momentumCount;

  size_t momentumOffset() const {
    return sizeof *this + roundUp<size_t>(scriptBytes, sizeof(float));
  }
  size_t size() const { return momentumOffset() + momentumCount * sizeof(float); }
};

constexpr const char* kScriptTensor = "lockstep.torch";

Snapshot allocateSnapshot(size_t bytes) {
  return std::make_shared<Mapping>(Mapping::anonymous(bytes));
}

std::array<TensorDescriptor, 1> getTensorDescriptors(const Snapshot& state) {
  return {{{kScriptTensor, {state->as<float>().size()}}}};
}

// Returns whether all values are finite.
template <typename Reader>
LOCKSTEP_VECTORIZED bool copyGradient(const Reader read, std::span<float> destination) {
  uint32_t nonFinite = 0;
  for (size_t i = 0; i < destination.size(); ++i) {
    nonFinite |= isFinite(destination[i] = read(i)) ? 0U : 1U;
  }
  return nonFinite == 0;
}

}  // namespace

SampleOrder makeSampleOrder(const LoopSettings& settings) {
  return {settings.sampleCount, settings.globalBatchSize, settings.shuffle, settings.dropLast,
          settings.seed};
}

TorchTask::TorchTask(Dependencies dependencies, const JobSpec& spec)
    : settings_(dependencies.settings),
      event_(dependencies.event),
      yieldEvent_(std::move(dependencies.yieldEvent)),
      collectives_(dependencies.collectives),
      heartbeatAgent_(dependencies.heartbeatAgent),
      sync_(spec.sync) {
  event_.worldSize = spec.workers();
  event_.isLocalSgd = sync_.isLocalSgd();
  event_.isAsync = sync_.isAsync();
  event_.isExact = sync_.isExact();
  emitEvent(LoopEventKind::Configure);
  reducedGradient_.resize(settings_.gradientFloats);
  if (sync_.hasOuterMomentum()) outerMomentum_.resize(settings_.gradientFloats);
}

void TorchTask::emitEvent(LoopEventKind kind) {
  event_.kind = kind;
  event_.stateStep = heartbeatAgent_.participant()->version().step;
  const LoopResponse response = yieldEvent_();
  collectives_.close();
  switch (response) {
    case LoopResponse::Done:
      return;
    case LoopResponse::AbandonGeneration:
      comm_->throwIfFailed();  // Its exception may name the unresponsive rank.
      throw PeerLost("the script repeats the step");
    case LoopResponse::Reject:
      throw InputError("{}", static_cast<const char*>(event_.data));
    case LoopResponse::Cancel:
      throw std::runtime_error("the script raised an exception");
  }
}

void TorchTask::emitCollectiveEvent(LoopEventKind kind) {
  collectives_.open(*comm_, fromSeconds(sync_.stallTimeoutSeconds));
  emitEvent(kind);
  heartbeatAgent_.participant()->setTotalSteps(settings_.totalSteps);
  heartbeatAgent_.setEpochSize(epoch());
}

void TorchTask::completeSpec(JobSpec& spec) const {
  spec.training = {.epochs = 1,
                   .globalBatchSize = settings_.globalBatchSize,
                   .microBatchSize = settings_.microBatchSize,
                   .reproducible = settings_.reproducible,
                   .logEvery = settings_.logEvery};
}

GradientLayout TorchTask::getGradientLayout(ShardSpec /*shard*/) const {
  GradientLayout layout{.parameters = {0, settings_.gradientFloats}, .bucketBoundaries = {0}};
  for (const uint64_t* next = settings_.tensors; layout.tensors.size() < settings_.tensorCount;
       next += 3) {
    layout.tensors.push_back({{next[0], next[1]}, next[2]});
  }
  return layout;
}

std::span<float> TorchTask::weights() {
  if (weights_ == nullptr) {
    emitEvent(LoopEventKind::FlattenWeights);
    weights_ = static_cast<float*>(const_cast<void*>(event_.data));
  }
  return {weights_, settings_.gradientFloats};
}

std::vector<float> TorchTask::saveRankState() {
  if (!sync_.isLocalSgd() && !sync_.isAsync()) return {};
  emitEvent(LoopEventKind::SaveRankState);
  const std::span words(static_cast<const float*>(event_.data), event_.size / sizeof(float));
  return {words.begin(), words.end()};
}

void TorchTask::loadRankState(std::span<const float> state) {
  event_.data = state.data();
  event_.size = state.size_bytes();
  emitEvent(LoopEventKind::LoadRankState);
}

void TorchTask::resume(const JobSpec& spec, StatisticsReducer /*reduceStatistics*/) {
  sync_ = spec.sync;
  event_.rank = comm_->rank();
  event_.worldSize = comm_->size();
  emitCollectiveEvent(LoopEventKind::BeginGeneration);
}

// Reports the entire run as one epoch, since the coordinator learns totalSteps only from its size.
EpochSize TorchTask::epoch() const {
  const SampleOrder order = makeSampleOrder(settings_);
  const auto stepsPerEpoch = static_cast<size_t>(order.stepsPerEpoch());
  const auto steps = static_cast<size_t>(settings_.totalSteps);
  const size_t samplesPerEpoch = std::min(order.samples, stepsPerEpoch * order.batchSize);
  return {settings_.totalSteps,
          steps / stepsPerEpoch * samplesPerEpoch + steps % stepsPerEpoch * order.batchSize};
}

size_t TorchTask::getBatchSize(int64_t stepsDone) const {
  return makeSampleOrder(settings_).getBatchSize(stepsDone);
}

void TorchTask::configurePartition(BatchPartition& partition) const {
  partition.setMicroBatching(settings_.microBatchSize, settings_.hasFixedMicroBatches);
  partition_ = &partition;
}

std::vector<IndexRange> TorchTask::getMicroBatches(int64_t stepsDone) const {
  std::vector<IndexRange> microBatches;
  partition_->getMicroBatches(getBatchSize(stepsDone), comm_->rank(), microBatches);
  return microBatches;
}

void TorchTask::load(const MicroBatch& batch) {
  event_.stepsDone = batchStepsDone_;
  event_.begin = batch.positions.begin;
  event_.end = batch.positions.end;
  emitEvent(LoopEventKind::LoadBatch);
}

void TorchTask::backward(const MicroBatch& /*batch*/, LossWeight weight, GradientReducer& reducer,
                         WriteMode mode) {
  event_.data = reducer.gradient();
  event_.scale = weight.perSample * weight.gradientScale;
  event_.accumulates = mode == WriteMode::Accumulate;
  emitEvent(LoopEventKind::Backward);
  reducer.lossSums()->loss += event_.loss * event_.lossWeight * weight.perSample;
  reducer.lossSums()->accuracy += event_.lossWeight * weight.perSample;
  reducer.markReadyFrom(0);
}

// LossSums::accuracy holds the sum of the loss weights.
float TorchTask::computeMeanLoss(LossSums sums) const {
  return sums.accuracy == 0 ? 0 : sums.loss / sums.accuracy;
}

// Local SGD skips update() on an idle rank, but the script's scheduler must count every step.
void TorchTask::runEmptyBatch() {
  if (sync_.isLocalSgd()) emitUpdate(nullptr);
}

void TorchTask::update(const ReducedGradient& gradient) {
  bool isGradientFinite = true;
  for (const GradientSegment& part : gradient.segments) {
    visitGradientReader(part, [&](const auto read) {
      isGradientFinite &=
          copyGradient(read, std::span(reducedGradient_).subspan(part.offset, part.first.count));
    });
  }
  isGradientValid_ = isGradientFinite || settings_.allowsNonFiniteGradient;
  if (isGradientValid_) emitUpdate(reducedGradient_.data());
}

void TorchTask::emitUpdate(const float* gradient) {
  const int64_t step = updateStepsDone_ + 1;
  event_.stepsDone = updateStepsDone_;
  event_.data = gradient;
  event_.endsRound = !sync_.isLocalSgd() || step % sync_.every == 0 || step == settings_.totalSteps;
  emitCollectiveEvent(LoopEventKind::Update);
}

// The script has already evaluated the weights, and every rank has the result.
Evaluation TorchTask::validate(IndexRange samples, const StageChannel& /*channel*/) {
  return {.loss = settings_.validationLoss * static_cast<double>(samples.size())};
}

Snapshot TorchTask::createInitialState() {
  return takeSnapshot(nullptr);
}

Snapshot TorchTask::takeSnapshot(Communicator* /*comm*/) {
  emitEvent(LoopEventKind::SaveState);
  const SnapshotHeader header{event_.size, outerMomentum_.size()};
  const Snapshot state = allocateSnapshot(header.size());
  state->as<SnapshotHeader>().front() = header;
  std::copy_n(static_cast<const std::byte*>(event_.data), header.scriptBytes,
              state->bytes().data() + sizeof header);
  std::ranges::copy(std::as_bytes(std::span(outerMomentum_)),
                    state->bytes().data() + header.momentumOffset());
  return state;
}

void TorchTask::loadSnapshot(Snapshot state) {
  const Generation generation = heartbeatAgent_.participant()->generation();
  // A fresh state is a snapshot of the one that the script already holds.
  if (generation.source == StateSource::Fresh) return;
  loadState(state, generation.start.step, /*isFromCheckpoint=*/true);
}

void TorchTask::loadState(const Snapshot& state, int64_t step, bool isFromCheckpoint) {
  const Bytes bytes = state->bytes();
  const SnapshotHeader header = bytes.size() < sizeof(SnapshotHeader)
                                    ? SnapshotHeader()
                                    : state->as<SnapshotHeader>().front();
  if ((header.momentumCount == 0) != outerMomentum_.empty() || header.scriptBytes > bytes.size() ||
      header.momentumCount > bytes.size() || header.size() != bytes.size()) {
    throw InputError(
        "the checkpoint does not match this job: it has {} DiLoCo momentum values and {} bytes; "
        "expected {} values (sync.strategy={}) and {} bytes",
        header.momentumCount, bytes.size(), outerMomentum_.size(), sync_.strategyName(),
        header.size());
  }
  event_.stepsDone = step;
  event_.isFromCheckpoint = isFromCheckpoint;
  event_.data = bytes.data() + sizeof header;
  event_.size = header.scriptBytes;
  emitEvent(LoopEventKind::LoadState);
  // Python has checked that the parameters match, so the stored and the current momentum can differ
  // in size only by the zeros that follow the parameters.
  const Bytes momentum = std::as_writable_bytes(std::span(outerMomentum_));
  std::copy_n(bytes.data() + header.momentumOffset(),
              std::min(momentum.size(), bytes.size() - header.momentumOffset()), momentum.data());
}

bool TorchTask::syncState(Communicator& comm, const StateTransfer& transfer) {
  comm_ = &comm;
  if (transfer.receivers.empty()) return true;
  const bool isReceiver = transfer.hasReceiver(comm.rank());
  Snapshot state = comm.rank() == transfer.sourceRank ? takeSnapshot(nullptr) : allocateSnapshot(0);
  size_t bytes = state->bytes().size();
  transfer.transfer(comm, asWritableBytes(bytes));
  if (isReceiver) state = allocateSnapshot(bytes);
  transfer.transfer(comm, state->bytes());
  const int64_t step = heartbeatAgent_.participant()->generation().start.step;
  if (isReceiver) loadState(state, step, /*isFromCheckpoint=*/false);
  return true;
}

Snapshot TorchTask::readCheckpoint(const Path& file, int64_t step) {
  const Shape shape = openCheckpoint(file).getShape(kScriptTensor);
  size_t floatCount = 0;
  try {
    floatCount = countElements(shape);
  } catch (const InputError& error) {
    throw CorruptCheckpoint(error.what());
  }
  const Snapshot state =
      allocateSnapshot(std::min(floatCount * sizeof(float), std::filesystem::file_size(file)));
  lockstep::readCheckpoint(file, step, getTensorDescriptors(state), state->as<float>());
  return state;
}

void TorchTask::writeCheckpoint(const Path& file, int64_t step, const Snapshot& state,
                                const TensorBytes& rankTensors) const {
  lockstep::writeCheckpoint(file, step, getTensorDescriptors(state), state->as<float>(),
                            rankTensors);
}

std::string TorchTask::writeModel(const Path& file, const Snapshot& /*state*/) {
  event_.data = file.c_str();
  emitEvent(LoopEventKind::WriteModel);
  OutputFile(file, OutputFile::Mode::WriteInPlace).sync();
  return event_.data == nullptr ? "" : static_cast<const char*>(event_.data);
}

}  // namespace lockstep
