#pragma once

#include "coordinator/artifact_store.h"
#include "spec/manifest.h"

// These functions throw ResourceExhausted if storage cannot hold a job's checkpoints and upload.

namespace lockstep {

// What is known about a job's size before it starts. An unknown value is zero.
struct JobSize {
  uint64_t parameterCount = 0;
  int64_t stepsPerEpoch = 0;
  uint64_t checkpointBytes = 0;  // If it is zero, it is computed from parameterCount.
  uint64_t uploadBytes = 0;      // The bytes that the client has yet to upload.
};

// Checks the quota of the job's namespace, and the free space of the volume that holds `artifacts`.
void checkStorage(const ArtifactStore& artifacts, const Manifest& manifest, const JobSize& size);
// Checks the free space of `directory`. If `isResumed`, the job replaces the checkpoints in it.
void checkOutputDirectorySpace(const Path& directory, const JobSpec& spec, const JobSize& size,
                               bool isResumed);

}  // namespace lockstep
