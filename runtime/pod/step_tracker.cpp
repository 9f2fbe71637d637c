#include "pod/step_tracker.h"

#include <algorithm>

namespace lockstep {

void StepTracker::scanOutput(std::string_view lines, TimePoint now) {
  const auto skipAll = [](std::string_view text, std::string_view characters) {
    return text.substr(std::min(text.find_first_not_of(characters), text.size()));
  };
  for (const std::string_view label :
       {"step", "Step", "STEP", "iter", "Iter", "iteration", "Iteration"}) {
    for (size_t offset = 0; (offset = lines.find(label, offset)) != std::string_view::npos;) {
      offset += label.size();
      const std::string_view value = skipAll(lines.substr(offset), " :='\"[#");
      const std::string_view step =
          value.substr(0, value.size() - skipAll(value, "0123456789").size());
      if (step.empty() || step == lastStep_) continue;
      if (!lastStep_.empty()) lastStepAt_ = now;
      lastStep_ = step;
    }
  }
}

std::optional<double> StepTracker::getSecondsSinceStep(TimePoint now) const {
  return lastStepAt_.transform([&](TimePoint stepAt) { return toSeconds(now - stepAt); });
}

}  // namespace lockstep
