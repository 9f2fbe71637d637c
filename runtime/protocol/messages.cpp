#include "protocol/messages.h"

#include <cinttypes>
#include <cstdio>

#include "base/error.h"
#include "protocol/file_names.h"
#include "protocol/json.h"

namespace lockstep {

std::string describe(WorkerId worker) {
  return fmt::format("pod {}, worker {}", worker.pod, worker.index);
}

std::string getCheckpointName(StateVersion version) {
  return fmt::format("step-{:09}-generation-{}.safetensors", version.step, version.generation);
}

std::string getCheckpointPath(StateVersion version) {
  return Path(kCheckpointDirectory) / getCheckpointName(version);
}

std::optional<StateVersion> parseCheckpointName(const std::string& name) {
  StateVersion version;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the result is checked below.
  std::sscanf(name.c_str(), "step-%18" SCNd64 "-generation-%18" SCNd64, &version.step,
              &version.generation);
  if (!version.exists() || getCheckpointName(version) != name) return std::nullopt;
  return version;
}

std::string getStagedPrefix(int pod) {
  return fmt::format("pod-{}-", pod);
}

std::string getStagedCheckpointName(StateVersion version, WorkerId writer) {
  return fmt::format("{}worker-{}-{}", getStagedPrefix(writer.pod), writer.index,
                     getCheckpointName(version));
}

std::string getStagedPreprocessingName(WorkerId writer) {
  return fmt::format("{}worker-{}-{}", getStagedPrefix(writer.pod), writer.index,
                     kPreprocessingFile);
}

std::string getStagedModelName(StateVersion version, WorkerId writer) {
  return getStagedCheckpointName(version, writer) + ".model";
}

template <typename Message>
std::string encode(const Message& message) {
  return toJsonString(message);
}

template <typename Message>
Message decode(const std::string& text) {
  try {
    return parseWithDepthLimit(text).get<Message>();
  } catch (const Json::exception& error) {
    throw InputError("invalid protocol message: {}", error.what());
  }
}

#define LOCKSTEP_MESSAGE(Type)              \
  template std::string encode(const Type&); \
  template Type decode(const std::string&);
NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(LOCKSTEP_MESSAGE, Empty, Assignment, GetAssignmentRequest,
                                         Generation, JoinResponse, JoinRequest, HeartbeatResponse,
                                         Heartbeat, StoreResponse, StoreRequest, CheckpointWritten,
                                         CheckpointCorrupt, ModelWritten, FatalErrorReport,
                                         WorkerExited, StepRecord, JobStatus, FileOpsResponse,
                                         InputChecksumsRequest, MirrorResponse, MirrorRequest,
                                         FileListing, PodReport, PodCommand))

}  // namespace lockstep
