#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace lockstep {

// Tracks when a command without the elastic training loop last logged a step.
class StepTracker {
 public:
  // Looks for step numbers such as "step 12", "global_step=12" or "iter: 12" in the command's
  // output.
  void scanOutput(std::string_view lines, TimePoint now);

  // Returns nullopt until two different steps have been logged.
  std::optional<double> getSecondsSinceStep(TimePoint now) const;

 private:
  std::string lastStep_;
  std::optional<TimePoint> lastStepAt_;
};

}  // namespace lockstep
