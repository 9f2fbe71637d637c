#pragma once

#include <cstdint>

namespace lockstep {

// Detects aborted NCCL operations, which complete without an error and may pass undefined data to
// ranks that have not aborted. After its operations, each rank writes a token (a hash of a round
// counter) to `outgoing`, or 0 if it has aborted. `outgoing` is all-reduced into `incoming`, and
// each rank checks that sum. The struct is stored in device memory.
struct AbortGuard {
  uint64_t outgoing;
  uint64_t incoming;
  uint64_t writeCount;
  uint64_t checkCount;
  uint32_t isCorrupt;  // Once set, it stays set.

  constexpr void writeToken(bool isAborted) {
    isCorrupt |= isAborted ? 1U : 0U;
    const uint64_t token = computeToken(++writeCount);
    outgoing = isCorrupt == 0 ? token : 0;
  }

  // Sets isCorrupt unless `incoming` is the sum of `rankCount` tokens of this round.
  constexpr void checkToken(int rankCount) {
    isCorrupt |=
        incoming == static_cast<uint64_t>(rankCount) * computeToken(++checkCount) ? 0U : 1U;
  }

  // Hashes `round`, so that a stale sum of earlier tokens in a buffer does not pass the check.
  static constexpr uint64_t computeToken(uint64_t round) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const uint64_t product = round * kGoldenRatio;
    return (product ^ product >> 32) * kGoldenRatio | 1;
  }
};

}  // namespace lockstep
