#include "strategies/state_files.h"

#include "base/log.h"
#include "checkpoint/checkpoint.h"

namespace lockstep {
namespace {

// Runs `action` again after a file system error that may be transient, such as EIO or ESTALE.
void retryIfUnavailable(const std::function<void()>& action) {
  for (const Duration delay : {200ms, 1000ms, 5000ms}) {
    try {
      return action();
    } catch (const Unavailable& error) {
      logLine("lockstep-worker: {}; retrying in {}", error.what(), formatSeconds(toSeconds(delay)));
      std::this_thread::sleep_for(delay);
    }
  }
  action();
}

}  // namespace

StateFiles::StateFiles(StateManager& stateManager, HeartbeatAgent& heartbeatAgent,
                       const OutputDirectory& outputDirectory)
    : stateManager_(stateManager),
      heartbeatAgent_(heartbeatAgent),
      client_(heartbeatAgent.workerEnv().coordinator),
      outputDirectory_(outputDirectory) {}

void StateFiles::beginCheckpoint(StateVersion version, Snapshot state, RankTensors rankTensors) {
  waitForCheckpoint();
  lastCheckpointStartTime_ = Clock::now();
  const auto write = [this, version](Snapshot snapshot, RankTensors byRank) {
    const auto writeTo = [&](const Path& file) {
      retryIfUnavailable(
          [&] { stateManager_.writeCheckpoint(file, version.step, snapshot, byRank.tensors); });
      snapshot.reset();
      byRank = {};
    };
    outputDirectory_.stage(
        client_, getStagedCheckpointName(version, heartbeatAgent_.workerEnv().worker), writeTo);
    outputDirectory_.callAndApplyFileOps(
        client_,
        CheckpointWritten{version, heartbeatAgent_.buildFullReport(client_, version.step)});
  };
  pendingWrite_ = std::async(std::launch::async, write, std::move(state), std::move(rankTensors));
}

bool StateFiles::waitForCheckpoint() {
  if (!pendingWrite_.valid()) return false;
  pendingWrite_.get();
  return true;
}

bool StateFiles::isCheckpointDue(TimePoint now, Duration interval) {
  if (pendingWrite_.valid() && pendingWrite_.wait_for(0s) != std::future_status::ready)
    return false;
  waitForCheckpoint();
  return now - lastCheckpointStartTime_ >= interval;
}

Snapshot StateFiles::readCheckpoint(StateVersion version, RankTensors& rankTensors) {
  waitForCheckpoint();
  Snapshot state;
  try {
    outputDirectory_.readCheckpoint(client_, version, [&](const Path& file) {
      retryIfUnavailable([&] { state = stateManager_.readCheckpoint(file, version.step); });
      const auto storage = std::make_shared<SafetensorsFile>(openCheckpoint(file));
      rankTensors = {storage->extractTensors(kRankTensorPrefix), storage};
    });
  } catch (const CorruptCheckpoint& error) {
    outputDirectory_.callAndApplyFileOps(client_, CheckpointCorrupt{version, error.what()});
    return nullptr;
  }
  return state;
}

void StateFiles::writeModel(StateVersion version, const Snapshot& state,
                            const std::optional<ValidationMetrics>& validation) {
  waitForCheckpoint();
  std::string configuration;
  outputDirectory_.stage(
      client_, getStagedModelName(version, heartbeatAgent_.workerEnv().worker),
      [&](const Path& file) {
        retryIfUnavailable([&] { configuration = stateManager_.writeModel(file, state); });
      });
  outputDirectory_.callAndApplyFileOps(
      client_,
      ModelWritten{version, validation, heartbeatAgent_.buildFullReport(client_), configuration});
}

}  // namespace lockstep
