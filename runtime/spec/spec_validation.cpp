#include "spec/spec_validation.h"

#include "base/error.h"
#include "base/process.h"

namespace lockstep {
namespace {

std::string listPresentFields(const SampleFiles& files) {
  std::string fieldNames;
  if (!files.inputs.empty()) fieldNames += " inputs";
  if (!files.labels.empty()) fieldNames += " labels";
  if (!files.csv.empty()) fieldNames += " csv";
  if (!files.label.empty()) fieldNames += " label";
  if (!files.text.empty()) fieldNames += " text";
  if (!files.tokens.empty()) fieldNames += " tokens";
  return files.fraction > 0 ? fieldNames + " fraction" : fieldNames;
}

void checkDataSourceFields(const DataSpec& data, bool isForGpt2) {
  const std::string train = listPresentFields(data.train);
  const std::string validation = listPresentFields(data.validation);
  const bool isCsv = train == " csv label";
  if (isForGpt2 && train != " text" && train != " tokens") {
    throw InputError("spec.data.train: gpt2 requires exactly one of text and tokens");
  }
  if (!isForGpt2 && !isCsv && train != " inputs labels") {
    throw InputError(
        "spec.data.train: set inputs and labels, or csv and label; text and tokens require gpt2");
  }
  if (!validation.empty() && validation != train && validation != " fraction" &&
      !(isCsv && validation == " csv")) {
    const std::string same = isForGpt2 ? train.substr(1) : "inputs and labels";
    throw InputError("spec.data.validation: set either {} or fraction", isCsv ? "csv" : same);
  }
  const ColumnsSpec& columns = data.columns;
  if (!isCsv &&
      !(columns.ignore.empty() && columns.categorical.empty() && columns.missing == "error")) {
    throw InputError("spec.data.columns: requires spec.data.train.csv");
  }
}

void checkGpt2(const JobSpec& spec) {
  const Gpt2Spec& gpt2 = *spec.model.gpt2;
  if (gpt2.width % gpt2.heads != 0) {
    throw InputError("spec.model.gpt2.heads: must be a divisor of width={}, got {}", gpt2.width,
                     gpt2.heads);
  }
  if (!spec.data.train.text.empty() && gpt2.vocabulary != 256) {
    throw InputError(
        "spec.model.gpt2.vocabulary: text is read as bytes, so it must be 256; for another "
        "vocabulary, tokenize the text and set spec.data.train.tokens");
  }
  if (spec.loss != "crossEntropy") {
    throw InputError("spec.loss: must be crossEntropy with gpt2, got {}", spec.loss);
  }
  if (!spec.data.shape.empty() || spec.data.scale != 1 || spec.data.standardize) {
    throw InputError("spec.data: shape, scale and standardize cannot be set with gpt2");
  }
}

void checkModel(const JobSpec& spec) {
  if (!spec.workingDir.empty()) throw InputError("spec.workingDir: requires spec.command");
  if (spec.launch != "auto") throw InputError("spec.launch: {} requires spec.command", spec.launch);
  if (spec.model.layers.empty() != spec.model.gpt2.has_value()) {
    throw InputError("spec.model: set exactly one of layers and gpt2");
  }
  checkDataSourceFields(spec.data, spec.model.gpt2.has_value());
  if (spec.model.gpt2) checkGpt2(spec);

  const TrainingSpec& training = spec.training;
  if (spec.model.hasBatchNorm() && training.microBatchSize > 0 &&
      training.microBatchSize < training.globalBatchSize) {
    throw InputError(
        "spec.training.microBatchSize: batchNorm cannot be combined with micro-batches, because "
        "it needs the full batch; omit this field or, with reproducible, set it to "
        "globalBatchSize");
  }
}

void checkCommand(const JobSpec& spec) {
  if (std::ranges::any_of(spec.command, [](const auto& word) { return word.contains('\0'); })) {
    throw InputError("spec.command: an argument cannot contain a NUL character");
  }
  if (spec.sync.backend == "mpi" || spec.sync.backend == "threads" || spec.sync.backend == "nccl") {
    throw InputError("spec.sync.backend: must be auto, shm or gloo with spec.command");
  }
  if (spec.sync.shardsOptimizer()) {
    throw InputError("spec.sync.strategy: reduceScatter cannot shard the optimizer of a command");
  }
  if (!spec.resumeFrom.empty()) {
    throw InputError(
        "spec.resumeFrom: cannot be combined with spec.command; a command job resumes from the "
        "files in its output directory");
  }
}

void checkEnv(const JobSpec& spec) {
  // The pod and its workers find the coordinator and each other through these variables.
  constexpr std::array<std::string_view, 17> kReservedNames{"RANK",
                                                            "LOCAL_RANK",
                                                            "WORLD_SIZE",
                                                            "LOCAL_WORLD_SIZE",
                                                            "LOCKSTEP_ADDRESS",
                                                            "LOCKSTEP_CA_FILE",
                                                            "LOCKSTEP_CLAIM_FOLDER",
                                                            "LOCKSTEP_COORDINATOR",
                                                            "LOCKSTEP_JOB",
                                                            "LOCKSTEP_LAUNCHER",
                                                            "LOCKSTEP_OUTPUT_DIR",
                                                            "LOCKSTEP_POD",
                                                            "LOCKSTEP_SECRET",
                                                            "LOCKSTEP_TELEMETRY",
                                                            "LOCKSTEP_UPLOAD_FOLDER",
                                                            "LOCKSTEP_WORKER",
                                                            "LOCKSTEP_WORKERS_PER_POD"};
  for (const auto& [name, value] : spec.env) {
    if (std::ranges::contains(kReservedNames, name)) {
      throw InputError("spec.env: {} is set by Lockstep and cannot be overridden", name);
    }
    if (value && value->contains('\0')) {
      throw InputError("spec.env: the value of {} cannot contain a NUL character", name);
    }
  }
}

void checkSync(const JobSpec& spec) {
  const SyncSpec& sync = spec.sync;
  const StrategyTraits& strategy = getTraits(sync.strategy);
  const bool hasStages = spec.pipelineStages > 1;
  const auto rejectIf = [](bool isInvalid, std::string_view message) {
    if (isInvalid) throw InputError("spec.{}", message);
  };
  rejectIf(sync.backend == "nccl" && !spec.usesGpus(), "sync.backend: nccl needs device: cuda");
  rejectIf(strategy.shardsOptimizer && !getTraits(sync.compression.method).supportsReduceScatter,
           "sync.compression: reduceScatter shards the gradient, and only bf16 and int8 "
           "can be sharded");
  rejectIf(sync.isLocalSgd() && sync.aggregation == "sum",
           "sync.aggregation: cannot be sum with localSgd or diloco, which average the weights");
  rejectIf(sync.balance && (!strategy.supportsBalance || hasStages),
           "sync.balance: needs allReduce or hierarchical, and one pipeline stage");
  rejectIf(
      spec.training.reproducible && !sync.isExact(),
      "training.reproducible: cannot be combined with compression, async, localSgd, diloco or an "
      "aggregation other than weighted, since those depend on the worker count");
  rejectIf(spec.training.reproducible && spec.training.clipNorm > 0 && spec.isSharded(),
           "training.reproducible: cannot be combined with clipNorm and a sharded "
           "gradient, since its norm would depend on the shard boundaries");
  rejectIf(hasStages && !strategy.supportsPipeline,
           "pipelineStages: the stages commit each step together, so the strategy must be auto or "
           "allReduce");
  rejectIf(
      hasStages && spec.model.gpt2,
      "pipelineStages: gpt2 ties its first layer to its last, so it cannot be split into stages; "
      "reduceScatter also saves memory");
  rejectIf(hasStages && spec.model.hasBatchNorm(),
           "pipelineStages: batchNorm needs the full batch, and stages process micro-batches");
  rejectIf(sync.allowsStaleness() && spec.model.hasBatchNorm(),
           "sync.strategy: batchNorm needs an all-reduce within each step, which async, localSgd "
           "and diloco omit");
}

}  // namespace

void checkCrossFieldConstraints(const JobSpec& spec) {
  spec.isCommand() ? checkCommand(spec) : checkModel(spec);
  checkEnv(spec);
  checkSync(spec);
  if (!spec.isCommand() && (spec.training.epochs > 0) == (spec.training.steps > 0)) {
    throw InputError("spec.training: set exactly one of epochs and steps");
  }
  if (spec.minReplicas > spec.replicas) {
    throw InputError(
        "spec.minReplicas: {} is more than the {} replicas, so the job would never run",
        spec.minReplicas, spec.replicas);
  }
  if (constexpr int kMaxWorkers = 16'384; spec.workers() > kMaxWorkers) {
    throw InputError("spec.replicas: the job would have {} workers, and the limit is {}",
                     spec.workers(), kMaxWorkers);
  }
  if (!spec.resumeFrom.empty() && !spec.output.claim.empty()) {
    throw InputError(
        "spec.resumeFrom: cannot be combined with output.claim; such a job resumes from the "
        "checkpoints in output.path");
  }
  if (spec.optimizer.nesterov && spec.optimizer.momentum == 0) {
    throw InputError("spec.optimizer.nesterov: requires momentum > 0");
  }
  if (spec.training.reproducible && spec.training.microBatchSize == 0) {
    throw InputError(
        "spec.training.microBatchSize: is required with reproducible, because it fixes the order "
        "of summation");
  }
}

size_t computeDefaultMicroBatchSize(const JobSpec& spec) {
  if (spec.model.hasBatchNorm()) return spec.training.globalBatchSize;
  // Stages idle while the pipeline fills and drains. This count keeps that bubble under 20%.
  constexpr int kMicroBatchesPerStage = 4;
  const int stages = std::min(spec.pipelineStages, spec.workers());
  const int microBatchCount =
      spec.workers() / stages * stages * (stages > 1 ? kMicroBatchesPerStage : 1);
  return ceilDiv(spec.training.globalBatchSize, static_cast<size_t>(microBatchCount));
}

int getWorkersPerHost(const JobSpec& spec) {
  return std::stoi(
      getEnvOr("OMPI_COMM_WORLD_LOCAL_SIZE", std::to_string(spec.getPodLaunchConfig().workers)));
}

std::string describeWorkerCountInvariance(const JobSpec& spec) {
  if (spec.isCommand() && spec.sync.isExact()) {
    return "depends on the script; with lockstep.torch.train, the same at any worker count";
  }
  if (!spec.sync.isExact()) return "depends on the worker count";
  return fmt::format("the same at any worker count, {}",
                     spec.training.reproducible ? "bit for bit" : "up to rounding");
}

std::string describeWorkerFailureCost(const JobSpec& spec) {
  const SyncSpec& sync = spec.sync;
  const std::string checkpoint = "the steps since the newest checkpoint";
  if (spec.isCommand()) {
    JobSpec withElasticLoop = spec;
    withElasticLoop.command.clear();
    return "a restart of the script; with lockstep.torch.train, " +
           describeWorkerFailureCost(withElasticLoop);
  }
  if (spec.workers() == 1) return checkpoint + ", as there is no other worker";
  if (sync.shardsOptimizer()) return checkpoint + ", as the optimizer state is sharded";
  if (spec.workers() < 2 * spec.pipelineStages) return checkpoint + ", as its stage has no replica";
  if (sync.backend == "mpi") return checkpoint + ", as mpirun terminates all ranks";
  if (sync.backend == "threads" && spec.replicas == 1)
    return checkpoint + ", as all workers share one process";
  const bool hasResidual = getTraits(sync.compression.method).usesErrorFeedback;
  return fmt::format(
      "{}{}", sync.isLocalSgd() ? "the steps since the last synchronization" : "the step in flight",
      hasResidual ? ", and its error-feedback residual" : "");
}

}  // namespace lockstep
