#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "device/accelerator.h"
#include "ops/portable/kernel_call.h"
#include "protocol/file_names.h"
#include "spec/spec_validation.h"

namespace lockstep {
namespace {

TrainingPlan makeCheckedPlan(const JobSpec& spec, Device& device,
                             const StoredPreprocessing& stored) {
  TrainingPlan plan(spec, stored);
  plan.checkFitsHostMemory(spec, getWorkersPerHost(spec));
  if (Accelerator* gpu = device.accelerator()) plan.checkFitsGpuMemory(spec, gpu->getFreeBytes());
  return plan;
}

// Returns half of the GPU memory that remains free after the model is allocated. The other half is
// reserved for the next dataset and for the CUDA libraries.
size_t getDatasetByteBudget(Device& device, const JobSpec& spec, const TrainingPlan& plan) {
  Accelerator* gpu = device.accelerator();
  if (gpu == nullptr) return 0;
  return static_cast<size_t>(
      std::max(0.0, static_cast<double>(gpu->getFreeBytes()) - plan.getDeviceBytes(spec)) / 2);
}

// Converts F32, BF16 or I32 values in host memory to floats.
std::vector<float> convertToFloats(TypedSpan values) {
  const auto convert = [&]<typename T>(T) {
    return std::span(reinterpret_cast<const T*>(values.data), values.count) |
           std::views::transform([](T value) { return static_cast<float>(value); }) |
           std::ranges::to<std::vector>();
  };
  return values.type == DType::I32 ? convert(int32_t{}) : visitFloatType(values.type, convert);
}

}  // namespace

Trainer::Trainer(const JobSpec& spec, Device& device, const StoredPreprocessing& stored,
                 InputFiles* inputFiles)
    : device_(device),
      inputFiles_(inputFiles),
      weightsFile_(spec.model.weights),
      plan_(makeCheckedPlan(spec, device, stored)),
      metadata_{.inputShape = plan_.network.inputShape(),
                .layers = spec.model.layers,
                .loss = spec.loss,
                .preprocessing = {.scale = static_cast<float>(spec.data.scale),
                                  .isDoublePrecision = plan_.sources.isDoublePrecision},
                .csvEncoding = plan_.sources.encoding},
      train_(readDataset(plan_.sources.train, spec)),
      usesRng_(plan_.network.usesRng()),
      slotSeeds_(device, device.slotCount()),
      rngSeed_(device, 1),
      staging_(device) {
  if (const auto& source = plan_.sources.validation)
    validation_.emplace(readDataset(*source, spec));
  if (spec.isSharded()) return;
  // Allocating before the worker joins keeps its peers from waiting for the allocation.
  allocateShard({});
  allocateMicroBatchSlots(plan_.getMicroBatchCapacity(spec));
}

void Trainer::checkInputFiles(std::string_view fieldPrefix) const {
  if (inputFiles_ != nullptr) inputFiles_->checkUnchanged(fieldPrefix);
}

void Trainer::verifyInputs() const {
  if (inputFiles_ != nullptr) inputFiles_->verifyChecksums();
}

Dataset Trainer::readDataset(const DataSource& source, const JobSpec& spec) {
  const Samples samples = source.read();
  if (plan_.gpt2) {
    checkTokens(samples, plan_.gpt2->vocabulary);
  } else {
    checkInputs(samples, metadata_.preprocessing.scale);
    checkLabels(samples, plan_.loss, countElements(plan_.network.outputShape()));
  }
  if (spec.data.standardize && &source == &plan_.sources.train) {
    metadata_.preprocessing.featureStats = plan_.sources.getFeatureStats(samples);
  }
  return {device_,
          {.samples = samples,
           .preprocessing = metadata_.preprocessing,
           .maxBatchSize = std::min(plan_.order.batchSize, plan_.order.samples),
           .maxDeviceBytes = getDatasetByteBudget(device_, spec, plan_)}};
}

ModelDescription Trainer::describeModel() const {
  if (plan_.gpt2) return {.configuration = plan_.gpt2->makeConfigJson()};
  return {{{kModelMetadataKey, metadata_.serialize()}}};
}

void Trainer::initializeState(std::span<float> full) const {
  if (weightsFile_.empty()) return plan_.network.initializeWeights(plan_.order.seed, full);
  withContext("spec.model.weights", [&] {
    plan_.initialWeights->readInto(modelDescriptors(), full);
    for (const TensorDescriptor& descriptor : modelDescriptors()) {
      if (!std::ranges::all_of(descriptor.slice(full),
                               [](float value) { return std::isfinite(value); })) {
        throw InputError("{}: tensor {} contains NaN or infinity", weightsFile_, descriptor.name);
      }
    }
  });
  checkInputFiles("spec.model.");
}

std::vector<ShardRange> Trainer::getShardRanges(ShardSpec shard) const {
  const IndexRange parameters = plan_.network.getParameterRange(plan_.getStageNodes(shard));
  const StateLayout local = plan_.getStateLayout(shard);
  const StateLayout full = plan_.getStateLayout({});
  // The parameters are padded to make the shards equal in size, so the last shards may extend past
  // parameters.end.
  const auto clampToParameters = [&](size_t index) {
    return std::min(parameters.begin + index, parameters.end);
  };

  std::vector<ShardRange> ranges{
      {parameters, 0}, {{full.weightCount, full.weightCount + local.auxCount}, local.weightCount}};
  for (size_t moment = 0; moment < plan_.optimizerConfig.momentCount(); ++moment) {
    const size_t begin = full.getMomentOffset(moment);
    ranges.push_back({{begin + clampToParameters(local.updated.begin),
                       begin + clampToParameters(local.updated.end)},
                      local.getMomentOffset(moment)});
  }
  return ranges;
}

std::span<float> Trainer::allocateShard(ShardSpec shard) {
  if (!optimizer_ || shard != shard_) {
    microBatchSlots_.clear();
    shard_ = shard;
    nodes_ = plan_.getStageNodes(shard);
    optimizer_.emplace(device_, plan_.optimizerConfig, plan_.getStateLayout(shard), plan_.dtype);
  }
  return optimizer_->state();
}

GradientLayout Trainer::getGradientLayout(ShardSpec shard) const {
  const Network& network = plan_.network;
  const IndexRange nodes = plan_.getStageNodes(shard);
  const IndexRange parameters = network.getParameterRange(nodes);
  GradientLayout layout{
      .parameters = {parameters.begin, parameters.begin + plan_.getStateLayout(shard).weightCount},
      .hasSyncBatchNorm = network.runningStatsSize() > 0};
  for (const Network::Node& node : std::span(network.nodes()).subspan(nodes.begin, nodes.size())) {
    if (node.parameters.size() == 0) continue;
    layout.bucketBoundaries.push_back(node.parameters.begin - parameters.begin);
    const std::vector<Parameter>& tensors = node.layer->info().parameters;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Shape& shape = tensors[i].shape;
      const size_t begin = node.offsets.at(i) - parameters.begin;
      layout.tensors.push_back(
          {{begin, begin + countElements(shape)}, shape.size() > 1 ? shape.front() : 1});
    }
  }
  return layout;
}

void Trainer::allocateMicroBatchSlots(size_t capacity) {
  if (!microBatchSlots_.empty() && microBatchSlots_.front().executor.capacity() == capacity) return;
  microBatchSlots_.clear();
  const Executor::Options options{.nodes = nodes_,
                                  .capacity = capacity,
                                  .weights = weights().data(),
                                  .runningStats = optimizer_->auxState().data(),
                                  .dtype = plan_.dtype,
                                  .bf16Weights = optimizer_->bf16Weights()};
  const size_t targetBytes = capacity * plan_.targetsPerSample * getElementSize(getTargetType());
  for (int stage = shard_.stage; stage < shard_.stages; ++stage) {
    microBatchSlots_.push_back(
        {Executor(plan_.network, device_, options), device_.allocate(targetBytes)});
  }
}

void Trainer::resume(const JobSpec& spec, StatisticsReducer reduceStatistics) {
  allocateMicroBatchSlots(plan_.getMicroBatchCapacity(spec));
  optimizer_->setTotalSteps(spec.training.totalSteps(plan_.order.stepsPerEpoch()));
  refreshWeights();
  reduceStatistics_ = std::move(reduceStatistics);
}

EpochSize Trainer::epoch() const {
  const SampleOrder& order = plan_.order;
  return {order.stepsPerEpoch(),
          order.samples - (order.dropLast ? order.samples % order.batchSize : 0)};
}

size_t Trainer::getBatchSize(int64_t stepsDone) const {
  return plan_.order.getBatchSize(stepsDone);
}

void Trainer::prepare(size_t slot, int64_t stepsDone, IndexRange localBatch) {
  slot_ = slot;
  localBatch_ = localBatch;
  globalSampleCount_ = getBatchSize(stepsDone);
  plan_.order.getSampleIndices(stepsDone, localBatch, samples_);
  for (size_t& sample : samples_) sample = plan_.sources.split.getTrainRow(sample);
  train_.select(slot, samples_);
  // The input files must be checked after a step's last read of them. On a GPU that read is
  // select(). On the CPU it is gatherBatch(), so load() does the check.
  if (device_.accelerator() != nullptr) checkInputFiles("spec.data.train.");
  slotSeeds_[slot] = hashCombine(plan_.order.seed, static_cast<uint64_t>(stepsDone));
}

void Trainer::prepareUpdate(size_t slot, int64_t stepsDone) {
  optimizer_->prepare(slot, stepsDone);
}

TensorView Trainer::viewTargets(const MicroBatchSlot& slot, size_t sampleCount) const {
  return {slot.targets.get(), getTargetType(), sampleCount, plan_.targetsPerSample};
}

void Trainer::gatherBatch(const Dataset& dataset, IndexRange positions,
                          const MicroBatchSlot& slot) const {
  const size_t sampleCount = positions.size();
  dataset.gather(slot_, positions,
                 isFirstStage() ? slot.executor.getInput(sampleCount) : TensorView(),
                 isLastStage() ? viewTargets(slot, sampleCount) : TensorView());
}

void Trainer::load(const MicroBatch& batch) {
  const auto [begin, end] = batch.positions;
  gatherBatch(train_, {begin - localBatch_.begin, end - localBatch_.begin},
              microBatchSlots_[batch.slotIndex]);
  if (device_.accelerator() == nullptr) checkInputFiles("spec.data.train.");
  if (usesRng_) device_.copyToDeviceAsync(asWritableBytes(slotSeeds_[slot_]), rngSeed_.data());
}

void Trainer::forward(const MicroBatch& batch) {
  microBatchSlots_[batch.slotIndex].executor.forward({.sampleCount = batch.positions.size(),
                                                      .globalSampleCount = globalSampleCount_,
                                                      .firstSampleIndex = batch.positions.begin,
                                                      .rngSeed = rngSeed_.data(),
                                                      .allReduce = &reduceStatistics_});
}

void Trainer::backward(const MicroBatch& batch, LossWeight weight, GradientReducer& reducer,
                       WriteMode mode) {
  backwardInto(batch, weight, reducer.lossSums(), reducer.gradient(), mode,
               [&reducer](size_t offset) { reducer.markReadyFrom(offset); });
}

void Trainer::backwardInto(const MicroBatch& batch, LossWeight weight, LossSums* lossSums,
                           float* gradient, WriteMode mode,
                           const Executor::ReadyCallback& onReady) {
  MicroBatchSlot& slot = microBatchSlots_[batch.slotIndex];
  const LossArgs loss{plan_.loss, viewTargets(slot, batch.positions.size()), weight.perSample,
                      lossSums, weight.gradientScale};
  slot.executor.backward(isLastStage() ? &loss : nullptr, gradient, mode, onReady);
}

StageIo Trainer::getStageIo(const MicroBatch& batch) const {
  const Executor& executor = microBatchSlots_[batch.slotIndex].executor;
  const size_t count = batch.positions.size();
  return {executor.getInput(count).flatten(), executor.getOutput(count).flatten(),
          executor.getGradOutput(count).flatten(), executor.getGradInput(count).flatten()};
}

void Trainer::runEmptyBatch() {
  forward({});
  microBatchSlots_.front().executor.backward(nullptr, nullptr, WriteMode::Overwrite);
}

void Trainer::update(const ReducedGradient& gradient) {
  optimizer_->step(slot_, gradient.segments, gradient.isCorrupt, gradient.beforeUpdate);
  if (const size_t count = plan_.network.runningStatsSize(); count > 0) {
    const TensorView runningStats{optimizer_->auxState().data(), DType::F32, 1, count};
    float* next = microBatchSlots_.front().executor.nextRunningStats();
    device_.ops().launch(
        kernels::Copy{{runningStats.withData(next), runningStats}, gradient.isCorrupt});
  }
}

bool Trainer::isBinaryClassifier() const {
  const size_t outputCount = countElements(plan_.network.outputShape());
  return hasAccuracy() && !plan_.gpt2 &&
         outputCount == (plan_.loss == LossKind::CrossEntropy ? 2U : 1U);
}

void Trainer::collectScores(size_t sampleCount, Evaluation& evaluation) {
  const MicroBatchSlot& slot = microBatchSlots_.front();
  const auto download = [this](TensorView tensor) {
    return convertToFloats(staging_.copyToHost(tensor.flatten()));
  };
  const std::vector<float> logits = download(slot.executor.getOutput(sampleCount));
  for (size_t i = 0; i < sampleCount; ++i) {
    evaluation.scores.push_back(logits.size() == sampleCount ? logits[i]
                                                             : logits[2 * i + 1] - logits[2 * i]);
  }
  evaluation.labels.append_range(download(viewTargets(slot, sampleCount)));
}

Evaluation Trainer::validate(IndexRange samples, const StageChannel& channel) {
  Dataset& dataset = validation_ ? *validation_ : train_;
  MicroBatchSlot& slot = microBatchSlots_.front();
  const DeviceArray<LossSums> batchSums(device_, 1);
  Evaluation total{.first = samples.begin};
  for (size_t first = samples.begin; first < samples.end; first += samples_.size()) {
    const size_t count = std::min(slot.executor.capacity(), samples.end - first);
    samples_.resize(count);
    std::ranges::iota(samples_, first);
    if (!validation_) {
      for (size_t& sample : samples_) sample = plan_.sources.split.getValidationRow(sample);
    }
    dataset.select(slot_, samples_);
    gatherBatch(dataset, {0, count}, slot);
    checkInputFiles("spec.data.");
    if (!isFirstStage()) channel.receiveInput(slot.executor.getInput(count).flatten());
    slot.executor.forward({count});
    if (!isLastStage()) {
      channel.sendOutput(slot.executor.getOutput(count).flatten());
      continue;
    }

    device_.fillZero(batchSums.data(), sizeof(LossSums));
    slot.executor.evaluateLoss({plan_.loss, viewTargets(slot, count), 1, batchSums.data()});
    const LossSums sums = device_.read(batchSums.data());
    total.loss += sums.loss;
    total.accuracy += sums.accuracy;
    if (isBinaryClassifier()) collectScores(count, total);
  }
  return total;
}

}  // namespace lockstep
