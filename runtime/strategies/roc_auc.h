#pragma once

#include <optional>
#include <span>

namespace lockstep {

// Returns the area under the ROC curve, with ties counting half. Returns nullopt if a score is NaN
// or only one class occurs. A label above 0.5 is positive.
std::optional<double> computeRocAuc(std::span<const float> scores, std::span<const float> labels);

}  // namespace lockstep
