#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/typed_span.h"
#include "spec/sync_traits.h"

namespace lockstep {

// A manifest's spec, field for field. The schema holds the defaults and the ranges, and
// docs/manifest.md the meanings. An optional field that is absent is zero or empty here.

struct LayerSpec {
  std::string type;
  size_t units = 0;
  size_t channels = 0;
  size_t kernel = 0;
  size_t stride = 0;
  size_t padding = 0;
  double rate = 0;
  std::vector<LayerSpec> layers;

  bool hasBatchNorm() const {
    return type == "batchNorm" || std::ranges::any_of(layers, &LayerSpec::hasBatchNorm);
  }
};

struct Gpt2Spec {
  size_t layers = 0;
  size_t heads = 0;
  size_t width = 0;
  size_t context = 0;
  size_t vocabulary = 0;
};

struct ModelSpec {
  std::vector<LayerSpec> layers;
  std::optional<Gpt2Spec> gpt2;
  std::string weights;

  bool hasBatchNorm() const { return std::ranges::any_of(layers, &LayerSpec::hasBatchNorm); }
};

// One of: `inputs` and `labels`, a CSV file, a text file, a token file, or (for validation only) a
// fraction of the training samples.
struct SampleFiles {
  std::string inputs;
  std::string labels;
  std::string csv;
  std::string label;
  std::string text;
  std::string tokens;
  double fraction = 0;
};

struct ColumnsSpec {
  std::vector<std::string> ignore;
  std::vector<std::string> categorical;
  std::string missing;
};

struct DataSpec {
  std::string claim;
  SampleFiles train;
  SampleFiles validation;
  Shape shape;
  double scale = 0;
  bool standardize = false;
  ColumnsSpec columns;
  bool shuffle = false;
  bool dropLast = false;
};

struct OptimizerSpec {
  std::string type;
  double learningRate = 0;
  double momentum = 0;
  bool nesterov = false;
  std::array<double, 2> betas{};
  double epsilon = 0;
  double weightDecay = 0;
};

struct ScheduleSpec {
  std::string type;
  int64_t warmupSteps = 0;

  bool operator==(const ScheduleSpec&) const = default;
};

struct TrainingSpec {
  int64_t epochs = 0;
  int64_t steps = 0;
  size_t globalBatchSize = 0;
  size_t microBatchSize = 0;
  uint64_t seed = 0;
  bool reproducible = false;
  std::string precision;
  double clipNorm = 0;
  ScheduleSpec schedule;
  int64_t logEvery = 0;

  int64_t totalSteps(int64_t stepsPerEpoch) const {
    return steps > 0 ? steps : epochs * stepsPerEpoch;
  }
  bool operator==(const TrainingSpec&) const = default;
};

struct CompressionSpec {
  CodecKind method = CodecKind::None;
  double ratio = 0;
  size_t rank = 0;
  size_t minBytes = 0;

  bool operator==(const CompressionSpec&) const = default;
};

struct SyncSpec {
  std::string preset;
  std::string backend;
  StrategyKind strategy = StrategyKind::Auto;
  int64_t every = 0;
  std::string aggregation;
  CompressionSpec compression;
  double bucketSizeMb = 0;
  bool overlap = false;
  bool balance = false;
  double heartbeatTimeoutSeconds = 0;
  double stallTimeoutSeconds = 0;

  std::string_view strategyName() const { return getTraits(strategy).name; }
  std::string_view codecName() const { return getTraits(compression.method).name; }
  bool usesCodec() const { return compression.method != CodecKind::None; }
  bool shardsOptimizer() const { return getTraits(strategy).shardsOptimizer; }
  bool hasOuterMomentum() const { return getTraits(strategy).hasOuterMomentum; }
  bool isAsync() const { return strategy == StrategyKind::Async; }
  bool usesGloo() const { return backend == "gloo" || backend == "tcp"; }
  bool isLocalSgd() const { return getTraits(strategy).isLocalSgd; }
  bool allowsStaleness() const { return getTraits(strategy).allowsStaleness; }
  // Returns whether the update is that of a single process, up to rounding.
  bool isExact() const { return !allowsStaleness() && !usesCodec() && aggregation == "weighted"; }
  bool operator==(const SyncSpec&) const = default;
};

struct CheckpointSpec {
  double everySeconds = 0;
  size_t keep = 0;

  bool operator==(const CheckpointSpec&) const = default;
};

struct OutputSpec {
  std::string claim;
  std::string path;
};

// An entry of spec.env. `value` is absent if the entry has valueFrom, which Kubernetes resolves.
struct EnvVarSpec {
  std::string name;
  std::optional<std::string> value;
};

// The settings that cannot change while a pod runs.
struct PodLaunchConfig {
  int workers = 0;
  std::string launcher;  // What starts the workers: "processes", "threads", "mpi" or "command".

  bool operator==(const PodLaunchConfig&) const = default;
};

// Omits `image`, `resources` and `template`, which are used only in pod manifests.
struct JobSpec {
  int replicas = 0;
  int minReplicas = 0;
  int workersPerPod = 0;
  std::string device;
  bool suspend = false;
  ModelSpec model;
  std::string loss;
  DataSpec data;
  OptimizerSpec optimizer;
  TrainingSpec training;
  SyncSpec sync;
  int pipelineStages = 1;
  CheckpointSpec checkpoint;
  std::string resumeFrom;
  OutputSpec output;
  std::vector<std::string> command;
  std::string launch = "auto";
  std::vector<EnvVarSpec> env;
  std::string workingDir;
  int terminationGracePeriodSeconds = 60;
  int backoffLimit = 0;
  int64_t activeDeadlineSeconds = 0;
  std::optional<int64_t> ttlSecondsAfterFinished;

  int workers() const { return replicas * workersPerPod; }
  bool usesGpus() const { return device == "cuda"; }
  bool isCommand() const { return !command.empty(); }
  // Returns whether the training state is split across the workers.
  bool isSharded() const { return pipelineStages > 1 || sync.shardsOptimizer(); }

  // With MPI, one mpirun starts all workers in one pod.
  int pods() const { return sync.backend == "mpi" ? 1 : replicas; }
  PodLaunchConfig getPodLaunchConfig() const {
    if (isCommand()) return {workersPerPod, "command"};
    const bool hasOwnLauncher = sync.backend == "mpi" || sync.backend == "threads";
    return {workers() / pods(), hasOwnLauncher ? sync.backend : "processes"};
  }
};

}  // namespace lockstep
