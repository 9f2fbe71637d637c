#pragma once

// The JSON form of a JobSpec. This header is slow to compile: include it only in .cpp files.

#include "base/json_fields.h"
#include "spec/job_spec.h"
#include "spec/yaml.h"

namespace lockstep {

// Returns the enumerator whose row in `table` has the name `value`. An empty name maps to the first
// enumerator: it occurs in a JoinResponse, whose `spec` is set only for JoinAction::Train.
template <typename Kind, typename Table>
Kind parseKind(const Json& value, const Table& table) {
  const auto name = value.get<std::string>();
  if (name.empty()) return {};
  const auto row = std::ranges::find(table, name, &Table::value_type::name);
  if (row == table.end()) {
    throw Json::other_error::create(500, "unknown strategy or codec '" + name + "'", nullptr);
  }
  return static_cast<Kind>(row - table.begin());
}

inline void to_json(Json& to, StrategyKind from) {
  to = getTraits(from).name;
}
inline void from_json(const Json& from, StrategyKind& to) {
  to = parseKind<StrategyKind>(from, kStrategyTraits);
}
inline void to_json(Json& to, CodecKind from) {
  to = getTraits(from).name;
}
inline void from_json(const Json& from, CodecKind& to) {
  to = parseKind<CodecKind>(from, kCodecTraits);
}

// Every key is optional, because a manifest omits the settings that do not apply to its job.
// clang-format off
LOCKSTEP_JSON_FIELDS(LayerSpec,
    optionalKey("type", self.type),
    optionalKey("units", self.units),
    optionalKey("channels", self.channels),
    optionalKey("kernel", self.kernel),
    optionalKey("stride", self.stride),
    optionalKey("padding", self.padding),
    optionalKey("rate", self.rate),
    optionalKey("layers", self.layers))
LOCKSTEP_JSON_FIELDS(Gpt2Spec,
    optionalKey("layers", self.layers),
    optionalKey("heads", self.heads),
    optionalKey("width", self.width),
    optionalKey("context", self.context),
    optionalKey("vocabulary", self.vocabulary))
LOCKSTEP_JSON_FIELDS(ModelSpec,
    optionalKey("layers", self.layers),
    optionalKey("gpt2", self.gpt2),
    optionalKey("weights", self.weights))
LOCKSTEP_JSON_FIELDS(SampleFiles,
    optionalKey("inputs", self.inputs),
    optionalKey("labels", self.labels),
    optionalKey("csv", self.csv),
    optionalKey("label", self.label),
    optionalKey("text", self.text),
    optionalKey("tokens", self.tokens),
    optionalKey("fraction", self.fraction))
LOCKSTEP_JSON_FIELDS(ColumnsSpec,
    optionalKey("ignore", self.ignore),
    optionalKey("categorical", self.categorical),
    optionalKey("missing", self.missing))
LOCKSTEP_JSON_FIELDS(DataSpec,
    optionalKey("claim", self.claim),
    optionalKey("train", self.train),
    optionalKey("validation", self.validation),
    optionalKey("shape", self.shape),
    optionalKey("scale", self.scale),
    optionalKey("standardize", self.standardize),
    optionalKey("columns", self.columns),
    optionalKey("shuffle", self.shuffle),
    optionalKey("dropLast", self.dropLast))
LOCKSTEP_JSON_FIELDS(OptimizerSpec,
    optionalKey("type", self.type),
    optionalKey("learningRate", self.learningRate),
    optionalKey("momentum", self.momentum),
    optionalKey("nesterov", self.nesterov),
    optionalKey("betas", self.betas),
    optionalKey("epsilon", self.epsilon),
    optionalKey("weightDecay", self.weightDecay))
LOCKSTEP_JSON_FIELDS(ScheduleSpec,
    optionalKey("type", self.type),
    optionalKey("warmupSteps", self.warmupSteps))
LOCKSTEP_JSON_FIELDS(TrainingSpec,
    optionalKey("epochs", self.epochs),
    optionalKey("steps", self.steps),
    optionalKey("globalBatchSize", self.globalBatchSize),
    optionalKey("microBatchSize", self.microBatchSize),
    optionalKey("seed", self.seed),
    optionalKey("reproducible", self.reproducible),
    optionalKey("precision", self.precision),
    optionalKey("clipNorm", self.clipNorm),
    optionalKey("schedule", self.schedule),
    optionalKey("logEvery", self.logEvery))
LOCKSTEP_JSON_FIELDS(CompressionSpec,
    optionalKey("method", self.method),
    optionalKey("ratio", self.ratio),
    optionalKey("rank", self.rank),
    optionalKey("minBytes", self.minBytes))
LOCKSTEP_JSON_FIELDS(SyncSpec,
    optionalKey("preset", self.preset),
    optionalKey("backend", self.backend),
    optionalKey("strategy", self.strategy),
    optionalKey("every", self.every),
    optionalKey("aggregation", self.aggregation),
    optionalKey("compression", self.compression),
    optionalKey("bucketSizeMb", self.bucketSizeMb),
    optionalKey("overlap", self.overlap),
    optionalKey("balance", self.balance),
    optionalKey("heartbeatTimeoutSeconds", self.heartbeatTimeoutSeconds),
    optionalKey("stallTimeoutSeconds", self.stallTimeoutSeconds))
LOCKSTEP_JSON_FIELDS(PodLaunchConfig,
    optionalKey("workers", self.workers),
    optionalKey("launcher", self.launcher))
LOCKSTEP_JSON_FIELDS(CheckpointSpec,
    optionalKey("everySeconds", self.everySeconds),
    optionalKey("keep", self.keep))
LOCKSTEP_JSON_FIELDS(OutputSpec,
    optionalKey("claim", self.claim),
    optionalKey("path", self.path))
LOCKSTEP_JSON_FIELDS(EnvVarSpec,
    optionalKey("name", self.name),
    optionalKey("value", self.value))
LOCKSTEP_JSON_FIELDS(JobSpec,
    optionalKey("replicas", self.replicas),
    optionalKey("minReplicas", self.minReplicas),
    optionalKey("workersPerPod", self.workersPerPod),
    optionalKey("device", self.device),
    optionalKey("suspend", self.suspend),
    optionalKey("model", self.model),
    optionalKey("loss", self.loss),
    optionalKey("data", self.data),
    optionalKey("optimizer", self.optimizer),
    optionalKey("training", self.training),
    optionalKey("sync", self.sync),
    optionalKey("pipelineStages", self.pipelineStages),
    optionalKey("checkpoint", self.checkpoint),
    optionalKey("resumeFrom", self.resumeFrom),
    optionalKey("output", self.output),
    optionalKey("command", self.command),
    optionalKey("launch", self.launch),
    optionalKey("env", self.env),
    optionalKey("workingDir", self.workingDir),
    optionalKey("terminationGracePeriodSeconds", self.terminationGracePeriodSeconds),
    optionalKey("backoffLimit", self.backoffLimit),
    optionalKey("activeDeadlineSeconds", self.activeDeadlineSeconds),
    optionalKey("ttlSecondsAfterFinished", self.ttlSecondsAfterFinished))
// clang-format on

}  // namespace lockstep
