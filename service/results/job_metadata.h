#pragma once

#include <limits>

#include "protocol/messages.h"
#include "spec/manifest.h"

// These functions maintain job.json, which records the job that owns an output directory. They
// throw an InputError, and change nothing, if a job would overwrite the output of a different job.

namespace lockstep {

// Writes job.json with the checksums of the job's input files. If the directory holds an earlier
// run of the job, the returned manifest keeps that run's resolved micro-batch size and gradient
// compression method.
Manifest initializeOutputDirectory(const Path& directory, const Manifest& manifest,
                                   int64_t totalSteps);
// Writes job.json, unless it exists, for a job whose input files only its workers can read.
void initializeWithoutChecksums(const Path& directory, const Manifest& manifest);
Manifest readJobManifest(const Path& directory);

// Records `checksums` on the first call, and throws an InputError if a later call differs.
void checkInputChecksums(const Path& directory, const Checksums& checksums);

// Returns the operations that make a job the owner of its output directory on a PVC: they archive
// earlier logs and copy job.json from `directory`, the operator's own directory for that job.
FileOps planPvcInitialization(const Path& directory, const PvcListing& pvc);
bool isOwnedByJob(const Path& directory, const PvcListing& pvc);

// Returns true if initializeOutputDirectory() would resume an earlier run of `manifest`.
bool canResumeInDirectory(const Path& directory, const Manifest& manifest);

// Returns the input preprocessing that a job with spec.resumeFrom inherits from `previous`, the
// output directory of the job that it resumes from.
StoredPreprocessing readInheritedPreprocessing(const Path& previous);

// Hard-links the checkpoints in `previous` into `directory`, and copies their preprocessing, unless
// `directory` already has a checkpoint.
void inheritCheckpoints(const Path& directory, const Path& previous,
                        int64_t totalSteps = std::numeric_limits<int64_t>::max());

// Moves Lockstep's files into a new archive directory, and returns its path. Returns nullopt if
// there was nothing to move.
std::optional<Path> archiveOutput(const Path& directory);

}  // namespace lockstep
