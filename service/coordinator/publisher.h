#pragma once

#include <mutex>
#include <set>

#include "core/coordinator_core.h"
#include "results/step_log.h"

namespace lockstep {

// Returns whether a checkpoint was ever published in `outputDirectory`, even if none remains.
bool hadCheckpoint(const Path& outputDirectory, const StepLog& stepLog);

// Publishes the checkpoints and models of a job: moves them from the staging directory, where
// workers write them, to their final names. It also prunes old checkpoints, and quarantines corrupt
// ones. Thread-safe.
//
// If this process can access the output directory, the publisher applies the file operations
// itself. If the directory is on a PVC, each request carries a listing of its files (PvcListing),
// and the response lists the operations for the worker to apply.
class Publisher {
 public:
  // `coreMutex` guards `core`. The publisher does not hold it while it renames or syncs files.
  Publisher(Path outputDirectory, StepLog& stepLog, CoordinatorCore& core, std::mutex& coreMutex)
      : directory_(std::move(outputDirectory)),
        stepLog_(stepLog),
        core_(core),
        coreMutex_(coreMutex) {}

  FileOpsResponse handleInputChecksums(const InputChecksumsRequest& request);
  FileOpsResponse handleCheckpointWritten(const CheckpointWritten& request);
  FileOpsResponse handleCorruptCheckpoint(const CheckpointCorrupt& request);
  FileOpsResponse handleModelWritten(const ModelWritten& request);
  MirrorResponse handleMirror(const MirrorRequest& request);
  // Records that steps may be logged before a checkpoint exists. Call it before the job starts from
  // step 0. It locks no mutex.
  void markFirstCheckpointPending() const;
  // Deletes the staged files of all pods other than `livePods`.
  void discardStagedFiles(const std::set<int>& livePods);

 private:
  using OptionalPvc = std::optional<PvcListing>;

  bool isOwnedByAnotherJob(const OptionalPvc& pvc) const;
  FileListing listFiles(const OptionalPvc& pvc) const;
  // Returns the operations that are left for the worker to apply.
  FileOps applyOrDelegate(const OptionalPvc& pvc, FileOps operations) const;
  // Calls a member function of the core with its mutex held.
  template <typename Function, typename... Args>
  auto callCore(Function function, const Args&... args);

  const Path directory_;
  StepLog& stepLog_;
  CoordinatorCore& core_;
  std::mutex& coreMutex_;
  std::mutex mutex_;  // Serializes file operations. It is locked before coreMutex_.
};

}  // namespace lockstep
