#include "coordinator/storage_check.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "models/gpt2.h"
#include "protocol/directory.h"
#include "results/publishing.h"

namespace lockstep {
namespace {

struct StorageRequirement {
  double bytes = 0;
  std::string description;
};

double estimateCheckpointBytes(const JobSpec& spec, const JobSize& size) {
  if (size.checkpointBytes > 0) return static_cast<double>(size.checkpointBytes);
  uint64_t parameterCount = size.parameterCount;
  if (parameterCount == 0 && spec.model.gpt2) {
    const Gpt2Spec& model = *spec.model.gpt2;
    const Gpt2 gpt2{model.layers,  model.heads,      model.width,
                    model.context, model.vocabulary, model.context};
    parameterCount = gpt2.makeNetwork().countParameters();
  }
  const int sgdMomentCount = spec.optimizer.momentum > 0 ? 1 : 0;
  const int momentCount = spec.optimizer.type == "sgd" ? sgdMomentCount : 2;
  const int floatsPerParameter = 1 + momentCount + (spec.sync.hasOuterMomentum() ? 1 : 0);
  // A checkpoint also holds per-rank state: the error-feedback residual, the pending gradient with
  // async, and the optimizer state with local SGD.
  const bool hasResidual = getTraits(spec.sync.compression.method).usesErrorFeedback;
  const int floatsPerRank = (hasResidual ? 1 : 0) + (spec.sync.isAsync() ? 1 : 0) +
                            (spec.sync.isLocalSgd() ? momentCount : 0);
  const int rankCount = spec.isCommand() ? 0 : spec.workers() / spec.pipelineStages;
  return static_cast<double>(parameterCount) * (floatsPerParameter + floatsPerRank * rankCount) *
         sizeof(float);
}

StorageRequirement computeCheckpointRequirement(const JobSpec& spec, const JobSize& size) {
  // A larger checkpoint.keep usually means "keep all", and then the checkpoint count depends on the
  // job's duration, which is unknown.
  constexpr size_t kMaxCountedCheckpoints = 10;
  const double checkpointBytes = estimateCheckpointBytes(spec, size);
  // The oldest checkpoint is removed only once its replacement has been written.
  auto count = static_cast<int64_t>(std::min(spec.checkpoint.keep, kMaxCountedCheckpoints) + 1);
  if (const int64_t totalSteps = spec.training.totalSteps(size.stepsPerEpoch); totalSteps > 0) {
    count = std::min(count, totalSteps + 1);
  }
  return {static_cast<double>(count) * checkpointBytes,
          fmt::format("{} checkpoints of {} (spec.checkpoint.keep is {})", count,
                      formatBytes(checkpointBytes), spec.checkpoint.keep)};
}

void checkFreeSpace(const Path& directory, const StorageRequirement& required) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(directory, error);
  // Some network file systems report no capacity.
  if (error || space.capacity == 0 || required.bytes <= static_cast<double>(space.available)) {
    return;
  }
  throw ResourceExhausted(
      "the job needs {} of storage for {}, but the disk of {} has {} free; free some space, or "
      "lower spec.checkpoint.keep",
      formatBytes(required.bytes), required.description, directory.string(),
      formatBytes(static_cast<double>(space.available)));
}

}  // namespace

void checkStorage(const ArtifactStore& artifacts, const Manifest& manifest, const JobSize& size) {
  StorageRequirement required = computeCheckpointRequirement(manifest.spec(), size);
  if (required.bytes == 0 || !manifest.spec().output.claim.empty()) required = {};
  if (const auto uploadBytes = static_cast<double>(size.uploadBytes); uploadBytes > 0) {
    required.description +=
        (required.bytes > 0 ? " and an upload of " : "an upload of ") + formatBytes(uploadBytes);
    required.bytes += uploadBytes;
  }
  if (required.bytes == 0) return;
  if (const std::optional<uint64_t> quota = artifacts.namespaceQuota()) {
    const auto stored = static_cast<double>(artifacts.computeStoredBytes(manifest.namespaceName()));
    if (stored + required.bytes > static_cast<double>(*quota)) {
      throw ResourceExhausted(
          "the job needs {} of storage for {}, but the namespace {} has a storage quota of {}, of "
          "which {} is in use; purge old results, lower spec.checkpoint.keep, or raise the quota",
          formatBytes(required.bytes), required.description, manifest.namespaceName(),
          formatBytes(static_cast<double>(*quota)), formatBytes(stored));
    }
  }
  checkFreeSpace(artifacts.root(), required);
}

void checkOutputDirectorySpace(const Path& directory, const JobSpec& spec, const JobSize& size,
                               bool isResumed) {
  StorageRequirement required = computeCheckpointRequirement(spec, size);
  const FileListing files = isResumed ? listOutputFiles(directory) : FileListing();
  for (const StateVersion version : listCheckpoints(files)) {
    required.bytes -= static_cast<double>(files.at(getCheckpointPath(version)));
  }
  checkFreeSpace(directory, required);
}

}  // namespace lockstep
