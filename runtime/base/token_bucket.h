#pragma once

#include <algorithm>

#include "base/clock.h"

namespace lockstep {

// A rate limiter that allows `burst` requests at once, and `perSecond` requests a second on
// average.
class TokenBucket {
 public:
  TokenBucket(double perSecond, double burst) : perSecond_(perSecond), burst_(burst) {}

  bool tryAcquire(TimePoint now) {
    usedTokens_ = std::max(usedTokens_ - perSecond_ * toSeconds(now - lastRequestTime_), 0.0);
    lastRequestTime_ = now;
    if (usedTokens_ + 1 > burst_) return false;
    ++usedTokens_;
    return true;
  }

 private:
  double perSecond_;
  double burst_;
  double usedTokens_ = 0;
  TimePoint lastRequestTime_;
};

}  // namespace lockstep
