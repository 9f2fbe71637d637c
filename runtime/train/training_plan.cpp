#include "train/training_plan.h"

#include <map>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "formats/array.h"
#include "models/gpt2_config.h"
#include "nn/executor.h"

namespace lockstep {
namespace {

// The schema has already rejected any other name.
template <typename Kind>
Kind parseEnum(const std::string& name, const std::map<std::string, Kind>& kinds) {
  return kinds.at(name);
}

OptimizerConfig makeOptimizerConfig(const JobSpec& spec) {
  const OptimizerSpec& optimizer = spec.optimizer;
  const ScheduleSpec& schedule = spec.training.schedule;
  return {.kind = parseEnum<OptimizerKind>(optimizer.type, {{"sgd", OptimizerKind::Sgd},
                                                            {"adam", OptimizerKind::Adam},
                                                            {"adamw", OptimizerKind::AdamW}}),
          .learningRate = optimizer.learningRate,
          .weightDecay = optimizer.weightDecay,
          .momentum = optimizer.momentum,
          .nesterov = optimizer.nesterov,
          .beta1 = optimizer.betas[0],
          .beta2 = optimizer.betas[1],
          .epsilon = optimizer.epsilon,
          .clipNorm = spec.training.clipNorm,
          .schedule = {parseEnum<LearningRateScheduleKind>(
                           schedule.type, {{"constant", LearningRateScheduleKind::Constant},
                                           {"linear", LearningRateScheduleKind::Linear},
                                           {"cosine", LearningRateScheduleKind::Cosine}}),
                       schedule.warmupSteps}};
}

void checkShapesMatchModel(const DataSource& source, const JobSpec& spec,
                           const TrainingPlan& plan) {
  const Shape& expected = plan.network.inputShape();
  const bool reshaped = !spec.data.shape.empty();
  const bool isCsv = source.csv.has_value();
  const bool matchesTraining = isReshapeOf(source.inputShape, plan.sources.train.inputShape);
  if (reshaped && !matchesTraining && countElements(source.inputShape) == countElements(expected)) {
    throw InputError("{}.inputs: a sample of {} has the shape {}, but the training samples have {}",
                     source.field, source.files.inputs, formatShape(source.inputShape),
                     formatShape(plan.sources.train.inputShape));
  }
  if (reshaped ? countElements(source.inputShape) != countElements(expected)
               : source.inputShape != expected) {
    throw InputError(
        "{}.{}: a sample of {} has the shape {}, but {} {}", source.field, isCsv ? "csv" : "inputs",
        isCsv ? source.files.csv : source.files.inputs, formatShape(source.inputShape),
        reshaped ? "spec.data.shape is" : "the training samples have", formatShape(expected));
  }
  if (countElements(source.labelShape) != plan.targetsPerSample) {
    throw InputError("{}.{}: a label of {} has the shape {}, but {} needs {}", source.field,
                     isCsv ? "label" : "labels", isCsv ? source.files.csv : source.files.labels,
                     formatShape(source.labelShape), spec.loss,
                     plan.loss == LossKind::CrossEntropy
                         ? "one class index per sample"
                         : "the model's output shape " + formatShape(plan.network.outputShape()));
  }
}

void checkClassCount(const std::vector<std::string>& classes, const TrainingPlan& plan) {
  const bool isBinary = plan.loss == LossKind::BinaryCrossEntropy;
  const size_t outputs = countElements(plan.network.outputShape());
  if (classes.empty() || classes.size() == (isBinary ? 2 : outputs)) return;
  std::string examples;
  for (const std::string& name : classes | std::views::take(12))
    examples += fmt::format(" '{:.40}'", name);
  throw InputError(
      "spec.data.train.label: the column has {} distinct labels, but {}:{}{}", classes.size(),
      isBinary ? "binaryCrossEntropy needs 2" : fmt::format("the model has {} outputs", outputs),
      examples, classes.size() > 12 ? " and more" : "");
}

std::optional<SafetensorsFile> openWeightsFile(const std::string& path) {
  if (path.empty()) return std::nullopt;
  SafetensorsFile file = withContext("spec.model.weights", [&] { return SafetensorsFile(path); });
  // Drop BatchNorm's num_batches_tracked, which PyTorch saves but does not use by default.
  file.rename([](const std::string& name) {
    return name.ends_with(".num_batches_tracked") ? std::string() : name;
  });
  return file;
}

void checkBatchHasVariance(const Network& network, size_t batchSize) {
  const auto normalizesOneValue = [](const Network::Node& node) {
    return node.layer && !node.layer->info().runningStats.empty() &&
           countElements(node.layer->info().input) == node.layer->info().input.front();
  };
  if (batchSize == 1 && std::ranges::any_of(network.nodes(), normalizesOneValue)) {
    throw InputError("spec.training.globalBatchSize: must be at least 2 with batchNorm, got 1");
  }
}

std::optional<Gpt2> makeGpt2Config(const ModelSpec& model,
                                   std::optional<SafetensorsFile>& weights) {
  if (!model.gpt2) return std::nullopt;
  const auto [layers, heads, width, context, vocabulary] = *model.gpt2;
  const size_t positionCount =
      weights ? withContext("spec.model.weights", [&] { return adaptGpt2Weights(*weights); }) : 0;
  Gpt2 gpt2{layers, heads, width, context, vocabulary, std::max(context, positionCount)};
  if (const Path config = Path(model.weights).replace_filename("config.json");
      weights && is_regular_file(config)) {
    applyGpt2Config(config, gpt2);
  }
  return gpt2;
}

}  // namespace

TrainingPlan::TrainingPlan(const JobSpec& spec, const StoredPreprocessing& stored)
    : loss(parseLossKind(spec.loss)),
      sources(spec, loss, stored),
      initialWeights(openWeightsFile(spec.model.weights)),
      gpt2(makeGpt2Config(spec.model, initialWeights)),
      network(
          gpt2 ? gpt2->makeNetwork()
               : makeNetwork(spec.data.shape.empty() ? sources.train.inputShape : spec.data.shape,
                             spec.model.layers)),
      dtype(spec.training.precision == "bf16" ? DType::BF16 : DType::F32),
      hasOuterMomentum(spec.sync.hasOuterMomentum()),
      optimizerConfig(makeOptimizerConfig(spec)) {
  if (network.parameterDescriptors().empty())
    throw InputError("spec.model.layers: no layer has weights to train");
  if (std::cmp_greater(spec.pipelineStages, network.getMaxStageCount())) {
    throw InputError(
        "spec.pipelineStages: must be at most {} for this model, got {}; each stage needs a layer "
        "with weights, and a residual block cannot be split",
        network.getMaxStageCount(), spec.pipelineStages);
  }
  if (loss == LossKind::CrossEntropy && !gpt2 && network.outputShape().size() > 1) {
    throw InputError(
        "spec.model.layers: crossEntropy needs one logit per class, but the model's output "
        "has the shape {}; is a flatten layer missing?",
        formatShape(network.outputShape()));
  }
  targetsPerSample = countElements(network.outputShape()) /
                     (loss == LossKind::CrossEntropy ? network.outputShape().back() : 1);

  const DataSpec& data = spec.data;
  checkShapesMatchModel(sources.train, spec, *this);
  // The classes of a resumed job are those of its checkpoint, which a client may be unable to read.
  if (sources.encoding && (spec.resumeFrom.empty() || stored.hasCheckpoint)) {
    checkClassCount(sources.encoding->classes, *this);
  }
  order = {.samples = sources.split.trainCount(),
           .batchSize = spec.training.globalBatchSize,
           .shuffle = data.shuffle,
           .dropLast = data.dropLast,
           .seed = spec.training.seed};
  if (order.stepsPerEpoch() == 0) {
    throw InputError("spec.data.dropLast: {} training samples are fewer than globalBatchSize={}",
                     order.samples, order.batchSize);
  }
  checkBatchHasVariance(network, order.batchSize);
  if (sources.validation) checkShapesMatchModel(*sources.validation, spec, *this);
  validationSampleCount =
      sources.validation ? sources.validation->count : sources.split.validationCount();
  if (initialWeights) {
    withContext("spec.model.weights",
                [&] { initialWeights->checkMatches(network.getAllDescriptors()); });
  }
}

size_t TrainingPlan::getMicroBatchCapacity(const JobSpec& spec) const {
  const size_t batch = std::min(order.batchSize, order.samples);
  // BatchNorm needs a rank's local batch at once. With sync.balance or training.reproducible, one
  // rank's local batch can be the full global batch.
  if (!spec.model.hasBatchNorm() || spec.sync.balance || spec.training.reproducible) {
    return std::min(spec.training.microBatchSize, batch);
  }
  return ceilDiv(batch, static_cast<size_t>(spec.minReplicas) * spec.workersPerPod);
}

IndexRange TrainingPlan::getStageNodes(ShardSpec shard) const {
  if (shard.stage == shard.stages) return {};
  if (shard.stages == 1) return network.allNodes();
  return network.partitionIntoStages(shard.stages)[shard.stage];
}

StateLayout TrainingPlan::getStateLayout(ShardSpec shard) const {
  // The padding makes the shards equal in size.
  const size_t weights = roundUp(network.getParameterRange(getStageNodes(shard)).size(),
                                 kAlignmentFloats * shard.shards);
  return {weights, hasOuterMomentum ? weights : network.runningStatsSize(),
          getEvenRange(weights, shard.shard, shard.shards)};
}

std::vector<TensorDescriptor> TrainingPlan::stateDescriptors() const {
  std::vector<TensorDescriptor> descriptors = network.getAllDescriptors();
  descriptors.append_range(
      getStateLayout({}).getMomentDescriptors(optimizerConfig, network.parameterDescriptors()));
  if (!hasOuterMomentum) return descriptors;
  for (const auto& [name, shape, offset] : network.parameterDescriptors()) {
    descriptors.push_back({name + ".outer_momentum", shape, network.flatSize() + offset});
  }
  return descriptors;
}

double TrainingPlan::getDeviceBytes(const JobSpec& spec) const {
  const int stages = std::min(spec.pipelineStages, spec.workers());
  const int shards = spec.sync.shardsOptimizer() ? spec.workers() : 1;
  const size_t gradientCopyCount =
      (spec.training.reproducible ? 3 : 1) + (spec.sync.isAsync() ? 1 : 0);
  double maxBytes = 0;
  for (int stage = 0; stage < stages; ++stage) {
    const ShardSpec shard{stage, stages, 0, shards};
    const StateLayout layout = getStateLayout(shard);
    const size_t stateBytes =
        (layout.getSize(optimizerConfig) + gradientCopyCount * layout.weightCount) * sizeof(float) +
        (dtype == DType::BF16 ? layout.weightCount * sizeof(BFloat16) : 0);
    const size_t microBatchBytes = Executor::getMemoryBytes(
        network,
        {.nodes = getStageNodes(shard), .capacity = getMicroBatchCapacity(spec), .dtype = dtype},
        spec.usesGpus());
    maxBytes = std::max(maxBytes, static_cast<double>(stateBytes) +
                                      static_cast<double>(microBatchBytes) * (stages - stage));
  }
  return maxBytes;
}

double TrainingPlan::getHostBytes(const JobSpec& spec) const {
  // The host holds a copy of the rank's state while it is saved or received.
  const auto stageCount = static_cast<size_t>(std::min(spec.pipelineStages, spec.workers()));
  const size_t stateCopy = spec.sync.shardsOptimizer()
                               ? getStateLayout({.shards = spec.workers()}).getSize(optimizerConfig)
                               : getStateLayout({}).getSize(optimizerConfig) / stageCount;
  const size_t syncCopyCount = (spec.sync.usesCodec() ? 2 : 0) + (spec.sync.isLocalSgd() ? 2 : 0);
  const size_t floats = stateCopy + syncCopyCount * network.flatSize() / stageCount;
  return static_cast<double>(floats * sizeof(float)) + (spec.usesGpus() ? 0 : getDeviceBytes(spec));
}

void TrainingPlan::checkFitsGpuMemory(const JobSpec& spec, size_t freeBytes) const {
  if (getDeviceBytes(spec) <= static_cast<double>(freeBytes)) return;
  throw ResourceExhausted(
      "spec.model: too large for the GPU's memory: with its {} parameters and a micro-batch of {} "
      "it needs {}, and {} are free",
      network.countParameters(), getMicroBatchCapacity(spec), formatBytes(getDeviceBytes(spec)),
      formatBytes(static_cast<double>(freeBytes)));
}

void TrainingPlan::checkFitsHostMemory(const JobSpec& spec, int workers) const {
  const auto available = static_cast<double>(getUsableMemoryBytes());
  const auto csvBytes = static_cast<double>(sources.bytes());
  if (csvBytes > getHostBytes(spec) && (getHostBytes(spec) + csvBytes) * workers > available) {
    throw InputError(
        "spec.data: too large for memory: each of {} workers holds {} of features, and this "
        "machine has {}",
        workers, formatBytes(csvBytes), formatBytes(available));
  }
  if (getHostBytes(spec) * workers > available) {
    throw InputError(
        "spec.model: too large for memory: with its {} parameters and a micro-batch of {}, a "
        "worker needs {}; this machine has {} for {} of the job's workers",
        network.countParameters(), getMicroBatchCapacity(spec), formatBytes(getHostBytes(spec)),
        formatBytes(available), workers);
  }
}

}  // namespace lockstep
