#pragma once

#include "base/clock.h"
#include "protocol/status.h"

namespace lockstep {

// Returns a line such as "step 40/100  loss 0.3120  5200 samples/s  12.0 s left".
std::string describeProgress(const JobStatus& status);
// Returns lines with the validation metrics, and a table of each worker's time and communication.
std::vector<std::string> describeResults(const JobStatus& status);
// Explains why a failed or suspended job has stopped.
std::string describeStopReason(const JobStatus& status);

// Shows a progress bar on a terminal, and otherwise logs a line every 5 s.
class ProgressDisplay {
 public:
  void show(const JobStatus& status);

 private:
  TimePoint nextLogTime_ = Clock::now() + 1s;
};

void showSummary(const JobStatus& status, double seconds);

}  // namespace lockstep
