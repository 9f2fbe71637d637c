#pragma once

#include <vector>

#include "spec/job_spec.h"

namespace lockstep {

// The training state that differs between ranks, at a step boundary. Training can continue without
// it, but equals an uninterrupted run only with it. A member that does not apply is empty.
struct RankState {
  // These two belong to a codec with error feedback; see Residuals.
  std::vector<float> residual;
  std::vector<float> warmStart;
  // With async, the next step's local gradient and header, computed before the last update.
  std::vector<float> pendingGradient;
  std::vector<float> optimizerState;  // With local SGD.
  // A job's last round of local SGD may be partial. These three are from before the synchronization
  // that ended it, so that a longer job can continue the round.
  std::vector<float> localWeights;
  std::vector<float> roundStartWeights;
  std::vector<float> roundStartMomentum;
  // The local sample count of pendingGradient, or the local and global ones of the partial round.
  std::vector<float> sampleCounts;
  std::vector<float> taskState;  // See TrainingTask::saveRankState.
};

inline bool hasRankState(const SyncSpec& sync) {
  return sync.isAsync() || sync.isLocalSgd() ||
         getTraits(sync.compression.method).usesErrorFeedback;
}

}  // namespace lockstep
