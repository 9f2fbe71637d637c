#pragma once

// The JSON form of the protocol's messages and of the job status. The keys and enum strings are a
// released format: older pods send them, and job databases and output directories store them.
// This header is slow to compile, so include it only in .cpp files.

#include <nlohmann/json.hpp>

#include "base/json_fields.h"
#include "protocol/messages.h"
#include "protocol/status.h"
#include "spec/spec_json.h"

namespace lockstep {

// clang-format off
NLOHMANN_JSON_SERIALIZE_ENUM(StateSource, {{StateSource::Fresh, "fresh"},
    {StateSource::Checkpoint, "checkpoint"}, {StateSource::Member, "member"}})
NLOHMANN_JSON_SERIALIZE_ENUM(JoinAction, {{JoinAction::Wait, "wait"}, {JoinAction::Train, "train"},
    {JoinAction::Save, "save"}, {JoinAction::Exit, "exit"}})
NLOHMANN_JSON_SERIALIZE_ENUM(HeartbeatAction, {{HeartbeatAction::Continue, "continue"},
    {HeartbeatAction::Reconfigure, "regroup"}, {HeartbeatAction::Abort, "abort"}})

NLOHMANN_JSON_SERIALIZE_ENUM(ErrorCode, {{ErrorCode::InvalidInput, "invalidInput"},
    {ErrorCode::ResourceExhausted, "resourceExhausted"}, {ErrorCode::Unavailable, "unavailable"},
    {ErrorCode::DataLoss, "dataLoss"}})
NLOHMANN_JSON_SERIALIZE_ENUM(DirectoryAccess, {{DirectoryAccess::Shared, "shared"},
    {DirectoryAccess::Remote, "remote"}, {DirectoryAccess::Pvc, "claim"}})

LOCKSTEP_JSON_FIELDS(FileOp,
    requiredKey("kind", self.kind),
    requiredKey("name", self.name),
    requiredKey("text", self.text),
    requiredKey("offset", self.offset))
LOCKSTEP_JSON_FIELDS(PvcListing,
    requiredKey("files", self.files),
    requiredKey("identity", self.jobMetadata))
LOCKSTEP_JSON_FIELDS(OutputLocation,
    requiredKey("access", self.access),
    requiredKey("path", self.path))
LOCKSTEP_JSON_FIELDS(FileOpsResponse,
    requiredKey("orders", self.fileOps),
    requiredKey("refusal", self.errorMessage))
LOCKSTEP_JSON_FIELDS(InputChecksumsRequest,
    requiredKey("checksums", self.checksums),
    optionalKey("claim", self.pvcListing),
    optionalKey("preprocessingWriter", self.preprocessingWriter))
LOCKSTEP_JSON_FIELDS(MirrorResponse,
    requiredKey("orders", self.fileOps),
    requiredKey("isDone", self.isDone))
LOCKSTEP_JSON_FIELDS(MirrorRequest,
    requiredKey("pod", self.pod),
    requiredKey("claim", self.pvcListing))
LOCKSTEP_JSON_FIELDS(WorkerId,
    requiredKey("pod", self.pod),
    requiredKey("index", self.index))
LOCKSTEP_JSON_FIELDS(StateVersion,
    requiredKey("step", self.step),
    requiredKey("generation", self.generation))
LOCKSTEP_JSON_FIELDS(StepRecord,
    requiredKey("step", self.step),
    requiredKey("time", self.time),
    requiredKey("loss", self.loss),
    requiredKey("workers", self.workers),
    requiredKey("generation", self.generation))
LOCKSTEP_JSON_FIELDS(WorkerCounters,
    optionalKey("operations", self.operations),
    optionalKey("bytesSent", self.bytesSent),
    optionalKey("communicationSeconds", self.communicationSeconds),
    optionalKey("phaseSeconds", self.phaseSeconds),
    optionalKey("samples", self.samples),
    optionalKey("bytesBeforeCodec", self.bytesBeforeCodec),
    optionalKey("bytesAfterCodec", self.bytesAfterCodec))
LOCKSTEP_JSON_FIELDS(WorkerProcess,
    requiredKey("host", self.host),
    requiredKey("pid", self.pid),
    requiredKey("metricsUrl", self.metricsUrl))
LOCKSTEP_JSON_FIELDS(EpochSize,
    requiredKey("steps", self.steps),
    requiredKey("samples", self.samples))
LOCKSTEP_JSON_FIELDS(WorkerReport,
    requiredKey("worker", self.worker),
    requiredKey("process", self.process),
    requiredKey("epoch", self.epoch),
    requiredKey("finished", self.finished),
    requiredKey("records", self.records),
    requiredKey("counters", self.counters))
LOCKSTEP_JSON_FIELDS(StoredPreprocessing,
    requiredKey("hasCheckpoint", self.hasCheckpoint),
    requiredKey("modelMetadata", self.modelMetadata))
LOCKSTEP_JSON_FIELDS(Assignment,
    requiredKey("spec", self.spec),
    requiredKey("inputs", self.inputs),
    requiredKey("folder", self.output),
    optionalKey("preprocessing", self.preprocessing))
LOCKSTEP_JSON_FIELDS(GetAssignmentRequest,
    optionalKey("worker", self.worker))
LOCKSTEP_JSON_FIELDS(MemberInfo,
    requiredKey("worker", self.worker),
    requiredKey("serial", self.sequenceNumber),
    requiredKey("lastGeneration", self.lastGeneration),
    requiredKey("hostIdentity", self.hostIdentity),
    requiredKey("label", self.version),
    optionalKey("leaving", self.isDraining),
    optionalKey("silentPeer", self.unreachablePeer))
LOCKSTEP_JSON_FIELDS(Generation,
    requiredKey("number", self.number),
    requiredKey("members", self.members),
    requiredKey("source", self.source),
    requiredKey("donor", self.sourceRank),
    requiredKey("start", self.start))
LOCKSTEP_JSON_FIELDS(JoinResponse,
    requiredKey("kind", self.kind),
    requiredKey("generation", self.generation),
    requiredKey("spec", self.spec))
LOCKSTEP_JSON_FIELDS(JoinRequest,
    requiredKey("candidate", self.member),
    requiredKey("report", self.report),
    optionalKey("claim", self.pvcListing))
LOCKSTEP_JSON_FIELDS(HeartbeatResponse,
    requiredKey("directive", self.action),
    requiredKey("loggedStep", self.loggedStep),
    requiredKey("secondsToNext", self.minIntervalSeconds))
LOCKSTEP_JSON_FIELDS(Heartbeat,
    requiredKey("generation", self.generation),
    requiredKey("leaving", self.isDraining),
    requiredKey("report", self.report))
LOCKSTEP_JSON_FIELDS(StoreResponse,
    requiredKey("generationIsOver", self.hasGenerationEnded),
    optionalKey("value", self.value))
LOCKSTEP_JSON_FIELDS(StoreRequest,
    requiredKey("generation", self.generation),
    requiredKey("key", self.key),
    optionalKey("value", self.value))
LOCKSTEP_JSON_FIELDS(CheckpointWritten,
    requiredKey("label", self.version),
    requiredKey("report", self.report),
    optionalKey("claim", self.pvcListing))
LOCKSTEP_JSON_FIELDS(CheckpointCorrupt,
    requiredKey("label", self.version),
    requiredKey("cause", self.cause),
    optionalKey("claim", self.pvcListing))
LOCKSTEP_JSON_FIELDS(ValidationMetrics,
    optionalKey("loss", self.loss),
    optionalKey("accuracy", self.accuracy),
    optionalKey("auc", self.auc),
    requiredKey("samples", self.samples))
LOCKSTEP_JSON_FIELDS(ModelWritten,
    requiredKey("label", self.version),
    optionalKey("validation", self.validation),
    requiredKey("report", self.report),
    requiredKey("configuration", self.configuration),
    optionalKey("claim", self.pvcListing))
LOCKSTEP_JSON_FIELDS(FatalErrorReport,
    requiredKey("cause", self.cause),
    requiredKey("hasDiverged", self.hasDiverged),
    requiredKey("report", self.report),
    optionalKey("code", self.code))
LOCKSTEP_JSON_FIELDS(WorkerExited,
    requiredKey("worker", self.worker),
    requiredKey("crash", self.crash))
LOCKSTEP_JSON_FIELDS(PodReport,
    requiredKey("pod", self.pod),
    requiredKey("attempt", self.attempt),
    requiredKey("rank", self.rank),
    requiredKey("pods", self.pods),
    requiredKey("isRunning", self.isRunning),
    requiredKey("hasSucceeded", self.hasSucceeded),
    requiredKey("isLeaving", self.isDraining),
    requiredKey("isOnLoop", self.usesElasticLoop),
    requiredKey("hasTrained", self.hasFinishedTraining),
    requiredKey("failure", self.failure),
    requiredKey("failedAt", self.failedAt),
    requiredKey("address", self.address),
    requiredKey("freePort", self.freePort),
    requiredKey("workers", self.workers),
    requiredKey("output", self.output),
    optionalKey("events", self.events),
    optionalKey("secondsSinceStep", self.secondsSinceStep))
LOCKSTEP_JSON_FIELDS(PodCommand,
    requiredKey("kind", self.kind),
    requiredKey("isOnLoop", self.usesElasticLoop),
    requiredKey("attempt", self.attempt),
    requiredKey("rank", self.rank),
    requiredKey("pods", self.pods),
    requiredKey("masterAddress", self.masterAddress),
    requiredKey("masterPort", self.masterPort))
NLOHMANN_JSON_SERIALIZE_ENUM(Phase, {{Phase::Pending, "Pending"}, {Phase::Running, "Running"},
    {Phase::Suspended, "Suspended"}, {Phase::Succeeded, "Succeeded"}, {Phase::Failed, "Failed"}})
LOCKSTEP_JSON_FIELDS(Condition,
    requiredKey("type", self.type),
    requiredKey("status", self.status),
    requiredKey("reason", self.reason),
    requiredKey("message", self.message),
    requiredKey("lastTransitionTime", self.lastTransitionTime))
LOCKSTEP_JSON_FIELDS(CommunicationStats,
    requiredKey("operations", self.operations),
    requiredKey("bytes", self.bytes),
    requiredKey("averageMs", self.averageMs),
    requiredKey("compressionRatio", self.compressionRatio))
LOCKSTEP_JSON_FIELDS(TimeBreakdown,
    requiredKey("data", self.data),
    requiredKey("compute", self.compute),
    requiredKey("wait", self.wait),
    requiredKey("update", self.update))
LOCKSTEP_JSON_FIELDS(WorkerStatus,
    requiredKey("rank", self.rank),
    requiredKey("pod", self.pod),
    requiredKey("host", self.host),
    requiredKey("pid", self.pid),
    requiredKey("metricsUrl", self.metricsUrl),
    requiredKey("samples", self.samples),
    requiredKey("seconds", self.seconds),
    requiredKey("communication", self.communication))
// The required keys of a status are those that the CRD requires.
LOCKSTEP_JSON_FIELDS(JobStatus,
    requiredKey("phase", self.phase),
    requiredKey("conditions", self.conditions),
    optionalKey("observedGeneration", self.observedGeneration),
    requiredKey("replicas", self.replicas),
    optionalKey("restarts", self.restarts),
    requiredKey("step", self.step),
    requiredKey("totalSteps", self.totalSteps),
    optionalKey("loss", self.loss),
    optionalKey("samplesPerSecond", self.samplesPerSecond),
    optionalKey("secondsLeft", self.secondsLeft),
    requiredKey("generation", self.generation),
    optionalKey("validation", self.validation),
    optionalKey("communication", self.communication),
    requiredKey("workers", self.workers),
    optionalKey("straggler", self.straggler))
// clang-format on

inline void to_json(Json& to, const Empty& /*from*/) {
  to = Json::object();
}
inline void from_json(const Json& /*from*/, Empty& /*to*/) {}

}  // namespace lockstep
