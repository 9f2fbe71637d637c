#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "protocol/directory.h"
#include "protocol/stored_preprocessing.h"
#include "spec/job_spec.h"

// The requests that pods and workers send to the coordinator, and its responses. Each request is
// the JSON body of a POST to its kRoute, relative to the job's coordinator URL, with the job's
// secret as the bearer token. protocol/json.h defines the JSON keys.
//
// A generation is one rendezvous round: a number and a fixed list of workers, its members. A
// draining worker or pod has been told to stop, and is leaving the job gracefully. A staged file is
// in the staging directory, until the coordinator has it moved to its final name.

namespace lockstep {

// The environment variables that configure a pod. Its workers inherit them.
constexpr const char* kCoordinatorEnvVar = "LOCKSTEP_COORDINATOR";
constexpr const char* kSecretEnvVar = "LOCKSTEP_SECRET";
constexpr const char* kJobEnvVar = "LOCKSTEP_JOB";
constexpr const char* kPodEnvVar = "LOCKSTEP_POD";
constexpr const char* kWorkersPerPodEnvVar = "LOCKSTEP_WORKERS_PER_POD";
constexpr const char* kLauncherEnvVar = "LOCKSTEP_LAUNCHER";
// These are optional.
constexpr const char* kCaFileEnvVar = "LOCKSTEP_CA_FILE";
constexpr const char* kMetricsPortEnvVar = "LOCKSTEP_METRICS_PORT";
// This is set if the pod must download the job's uploaded input files.
constexpr const char* kUploadDirectoryEnvVar = "LOCKSTEP_UPLOAD_FOLDER";
// This is set if the output directory is on a PVC (spec.output.claim).
constexpr const char* kPvcDirectoryEnvVar = "LOCKSTEP_CLAIM_FOLDER";
// This is set if a command's working directory is on the machine of `lockstep serve`, so that the
// pod must copy the files that the command writes there to the output directory.
constexpr const char* kCollectResultsEnvVar = "LOCKSTEP_COLLECT_RESULTS";
// The pod sets these for each worker.
constexpr const char* kWorkerEnvVar = "LOCKSTEP_WORKER";
constexpr const char* kAddressEnvVar = "LOCKSTEP_ADDRESS";
constexpr const char* kMetricsUrlEnvVar = "LOCKSTEP_METRICS_URL";

// A worker exits with this status after it has sent a FatalErrorReport.
constexpr int kFatalErrorExitStatus = 2;

// Identifies a worker. Pod numbers are never reused within a job.
struct WorkerId {
  int pod = 0;
  int index = 0;

  auto operator<=>(const WorkerId&) const = default;
};

// Identifies a training state. States with equal versions are bitwise identical, and a greater
// version is newer.
struct StateVersion {
  int64_t step = -1;       // The number of completed steps, or -1 if there is no state.
  int64_t generation = 0;  // The generation that computed the last step.

  bool exists() const { return step >= 0; }
  auto operator<=>(const StateVersion&) const = default;
};

// One line of metrics.jsonl.
struct StepRecord {
  int64_t step = 0;
  double time = 0;
  double loss = 0;
  int64_t workers = 0;
  int64_t generation = 0;
};

// Cumulative counters since the worker started.
struct WorkerCounters {
  uint64_t operations = 0;
  uint64_t bytesSent = 0;
  double communicationSeconds = 0;
  std::array<double, 4> phaseSeconds{};  // Indexed by StepPhase.
  uint64_t samples = 0;
  uint64_t bytesBeforeCodec = 0;
  uint64_t bytesAfterCodec = 0;
};

inline double computeCompressionRatio(uint64_t bytesBeforeCodec, uint64_t bytesAfterCodec) {
  if (bytesAfterCodec == 0) return 1;
  return static_cast<double>(bytesBeforeCodec) / static_cast<double>(bytesAfterCodec);
}

struct WorkerProcess {
  std::string host;
  int pid = 0;
  std::string metricsUrl;
};

// Both fields are 0 until the worker has loaded its dataset.
struct EpochSize {
  int64_t steps = 0;
  uint64_t samples = 0;
};

// A worker's progress, attached to heartbeats, join requests, and the requests that report a
// written file or a fatal error. It is self-contained, so a restarted coordinator can rebuild its
// view of the worker from one report.
struct WorkerReport {
  WorkerId worker;
  WorkerProcess process;
  EpochSize epoch;
  StepRecord finished;              // The latest step that every member has applied.
  std::vector<StepRecord> records;  // Committed steps that may not be in metrics.jsonl yet.
  WorkerCounters counters;
};

struct Empty {};

// How workers access the output directory.
enum class DirectoryAccess : uint8_t {
  Shared,  // Workers share a file system with the coordinator.
  Remote,  // Workers upload and download files through a local directory.
  Pvc,     // Only pods mount it. They send a PvcListing and apply the returned FileOps.
};

// Where workers write their outputs and read checkpoints.
struct OutputLocation {
  DirectoryAccess access = DirectoryAccess::Shared;
  std::string path;
};

// The job configuration that a pod or a worker fetches at startup.
struct Assignment {
  JobSpec spec;
  std::map<std::string, std::string> inputs;  // Maps a manifest field to the path of its file.
  OutputLocation output;
  std::optional<StoredPreprocessing> preprocessing;  // It is set only for DirectoryAccess::Remote.
};

struct GetAssignmentRequest {
  static constexpr const char* kRoute = "hello";
  using Response = Assignment;

  WorkerId worker;
};

// Maps a manifest field to the checksum of its input file.
using Checksums = std::map<std::string, std::string>;

// If `fileOps` is not empty, the worker applies them and repeats its request with a new
// PvcListing.
struct FileOpsResponse {
  FileOps fileOps;
  std::string errorMessage;  // If this is not empty, the job fails with this message.
};

// A worker sends this before its first JoinRequest, so that a replacement cannot train on different
// data from its peers.
struct InputChecksumsRequest {
  static constexpr const char* kRoute = "inputs";
  using Response = FileOpsResponse;

  Checksums checksums;
  std::optional<PvcListing> pvcListing;
  std::optional<WorkerId> preprocessingWriter;  // The worker, if it has staged preprocessing.json.
};

// Describes a worker that requests membership in the next generation.
struct MemberInfo {
  WorkerId worker;
  // This increases with each JoinRequest, so that a stale request can be ignored.
  int64_t sequenceNumber = 0;
  int64_t lastGeneration = 0;  // The last generation that the worker entered.
  // The kernel's boot ID and the network namespace. Workers with equal values are on one host.
  std::string hostIdentity;
  StateVersion version;
  bool isDraining = false;
  std::optional<WorkerId> unreachablePeer;  // The member that timed out in `lastGeneration`.
};

enum class StateSource : uint8_t { Fresh, Checkpoint, Member };

struct Generation {
  int64_t number = 0;
  std::vector<MemberInfo> members;  // Indexed by rank.
  StateSource source = StateSource::Fresh;
  // The rank that has the starting state, or initializes it, or loads it from a checkpoint.
  int sourceRank = 0;
  StateVersion start;

  // Returns true if the members only write a checkpoint of their sharded state, and run no step.
  bool isForCheckpoint() const { return std::ranges::any_of(members, &MemberInfo::isDraining); }
};

// Wait means that the worker repeats its JoinRequest. Save tells a draining worker to write a
// checkpoint.
enum class JoinAction : uint8_t { Wait, Train, Save, Exit };

struct JoinResponse {
  JoinAction kind = JoinAction::Wait;
  Generation generation;  // Set only for Train.
  JobSpec spec;           // Set only for Train. Its mutable fields may have changed.
};

// The coordinator long-polls this request for a short time before it responds with Wait.
struct JoinRequest {
  static constexpr const char* kRoute = "join";
  using Response = JoinResponse;

  MemberInfo member;
  WorkerReport report;
  // A worker without state sends this, since it may need a checkpoint.
  std::optional<PvcListing> pvcListing;
};

enum class HeartbeatAction : uint8_t { Continue, Reconfigure, Abort };

struct HeartbeatResponse {
  HeartbeatAction action = HeartbeatAction::Continue;
  int64_t loggedStep = 0;  // The worker may discard its StepRecords up to this step.
  // The minimum time until the next heartbeat. It grows with the number of workers.
  double minIntervalSeconds = 0;
};

struct Heartbeat {
  static constexpr const char* kRoute = "heartbeat";
  using Response = HeartbeatResponse;

  int64_t generation = 0;  // This is 0 between generations.
  bool isDraining = false;
  WorkerReport report;
};

struct StoreResponse {
  bool hasGenerationEnded = false;
  std::optional<std::string> value;
};

// Accesses the rendezvous store. It sets `key` if `value` is present, and otherwise long-polls for
// the key's value.
struct StoreRequest {
  static constexpr const char* kRoute = "store";
  using Response = StoreResponse;

  int64_t generation = 0;
  std::string key;
  std::optional<std::string> value;
};

// Reports that this worker has written the checkpoint of `version` to the staging directory.
struct CheckpointWritten {
  static constexpr const char* kRoute = "checkpoint";
  using Response = FileOpsResponse;

  StateVersion version;
  WorkerReport report;
  std::optional<PvcListing> pvcListing;
};

struct CheckpointCorrupt {
  static constexpr const char* kRoute = "damaged";
  using Response = FileOpsResponse;

  StateVersion version;
  std::string cause;
  std::optional<PvcListing> pvcListing;
};

struct ValidationMetrics {
  std::optional<double> loss;  // Absent if the loss is not finite.
  std::optional<double> accuracy;
  std::optional<double> auc;  // Present only for binary classification.
  uint64_t samples = 0;
};

// Reports that this worker has written the final model to the staging directory.
struct ModelWritten {
  static constexpr const char* kRoute = "model";
  using Response = FileOpsResponse;

  StateVersion version;
  std::optional<ValidationMetrics> validation;
  WorkerReport report;
  std::string configuration;  // If not empty, this becomes the content of config.json.
  std::optional<PvcListing> pvcListing;
};

// Reports a non-retryable error, which fails the job.
struct FatalErrorReport {
  static constexpr const char* kRoute = "reject";
  using Response = Empty;

  std::string cause;
  bool hasDiverged = false;
  WorkerReport report;
  std::optional<ErrorCode> code;  // If it is absent, the job's input is invalid.
};

// A pod sends this when one of its workers has exited.
struct WorkerExited {
  static constexpr const char* kRoute = "ended";
  using Response = Empty;

  WorkerId worker;
  std::string crash;  // For example "exited with status 1". Empty after a clean exit.
};

// The coordinator's instruction to a pod that runs spec.command. Each start of the command on all
// pods is an attempt. `rank` is the pod's node rank, and `pods` is the pod count.
struct PodCommand {
  // The integer values are part of the wire format.
  enum class Kind : uint8_t { Continue, Start, Stop };

  Kind kind = Kind::Continue;
  bool usesElasticLoop =
      false;  // If true, a failed pod is replaced and the other pods keep running.
  // The remaining fields are set only for Start.
  int64_t attempt = 0;
  int rank = 0;
  int pods = 0;
  std::string masterAddress;
  int masterPort = 0;
};

// A pod that runs spec.command sends this ten times a second. The coordinator long-polls it while
// the pod is idle.
struct PodReport {
  static constexpr const char* kRoute = "pod";
  using Response = PodCommand;

  int pod = 0;
  // These fields describe the most recent Start command and its outcome.
  int64_t attempt = 0;
  int rank = 0;
  int pods = 0;
  bool isRunning = false;
  bool hasSucceeded = false;
  bool isDraining = false;
  bool usesElasticLoop = false;
  bool hasFinishedTraining = false;  // True once the elastic training loop has run to completion.
  std::string failure;
  double failedAt = 0;

  std::string address;
  int freePort = 0;  // An unused TCP port on `address`, a candidate for MASTER_PORT.
  std::vector<WorkerReport> workers;  // Reports for the workers that send no heartbeats.
  std::string output;                 // Process output to append to job.log.
  // Messages of the pod, which the coordinator records as events.
  std::vector<std::string> events;
  // The time since the running command last logged a step. It is absent before the first step.
  std::optional<double> secondsSinceStep;
};

struct MirrorResponse {
  FileOps fileOps;
  bool isDone = false;
};

// A pod with an output PVC sends this every second, to copy the coordinator's files (status, logs
// and report) to the PVC. After its workers exit, it repeats the request until `isDone`.
struct MirrorRequest {
  static constexpr const char* kRoute = "mirror";
  using Response = MirrorResponse;

  int pod = 0;
  PvcListing pvcListing;
};

// These routes are relative to the job's coordinator URL, and are followed by a file name. GET on
// kUploadRoute downloads an uploaded input file, or lists those files if the name is empty. GET on
// kCheckpointRoute downloads a checkpoint, and PUT on kStagingRoute writes to the staging
// directory. kResultRoute supports GET, PUT and DELETE for the files that spec.command writes.
constexpr std::string_view kUploadRoute = "upload/";
constexpr std::string_view kCheckpointRoute = "checkpoints/";
constexpr std::string_view kStagingRoute = "staging/";
constexpr std::string_view kResultRoute = "results/";

// Returns text such as "pod 2, worker 0".
std::string describe(WorkerId worker);

// These functions build file names. A staged name includes the writer's ID to avoid collisions.
std::string getCheckpointName(StateVersion version);
std::string getCheckpointPath(StateVersion version);  // Relative to the output directory.
std::optional<StateVersion> parseCheckpointName(const std::string& name);
std::string getStagedPrefix(int pod);
std::string getStagedCheckpointName(StateVersion version, WorkerId writer);
std::string getStagedPreprocessingName(WorkerId writer);
std::string getStagedModelName(StateVersion version, WorkerId writer);

// These convert each request and response above to and from JSON. decode throws InputError.
template <typename Message>
std::string encode(const Message& message);
template <typename Message>
Message decode(const std::string& text);

}  // namespace lockstep
