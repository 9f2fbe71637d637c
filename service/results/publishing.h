#pragma once

#include <set>

#include "protocol/messages.h"

// Workers write checkpoints and models to .staging/ in the output directory. To publish such a file
// is to rename it atomically to its final path. These pure functions plan those renames, and the
// deletion of old checkpoints and abandoned staged files.

namespace lockstep {

// Returns the versions of the published checkpoints, oldest first.
std::set<StateVersion> listCheckpoints(const FileListing& files);
StateVersion findLatestCheckpoint(const FileListing& files);
bool hasQuarantinedCheckpoint(const FileListing& files);

// Publishes the staged checkpoint and prunes all but the latest `keepCount`. A staged checkpoint
// that is not at a later step than the latest published one is deleted instead.
FileOps planPublishCheckpoint(const FileListing& files, StateVersion version, WorkerId writer,
                              size_t keepCount);
// If the checkpoint of `version` is later than all others, a finished job has resumed training, so
// this renames its outdated model to kPreviousModelFile. Apply the result after that of
// planPublishCheckpoint.
FileOps planRenameOutdatedModel(const FileListing& files, StateVersion version);
FileOps planPublishPreprocessing(const FileListing& files, WorkerId writer);
FileOps planPublishModel(const FileListing& files, StateVersion version, WorkerId writer,
                         const std::string& configuration = "");
// Renames a corrupt checkpoint with the suffix ".damaged", so that it is ignored but not lost.
FileOps planQuarantine(const FileListing& files, StateVersion corrupt);
FileOps planDiscardStaged(const FileListing& files, const std::set<int>& livePods);

}  // namespace lockstep
