#include "strategies/roc_auc.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace lockstep {

std::optional<double> computeRocAuc(std::span<const float> scores, std::span<const float> labels) {
  std::vector<float> positives;
  std::vector<float> negatives;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (std::isnan(scores[i])) return std::nullopt;
    (labels[i] > 0.5F ? positives : negatives).push_back(scores[i]);
  }
  if (positives.empty() || negatives.empty()) return std::nullopt;
  std::ranges::sort(negatives);
  double concordantPairCount = 0;
  for (const float score : positives) {
    const auto ties = std::ranges::equal_range(negatives, score);
    concordantPairCount += static_cast<double>(ties.begin() - negatives.begin()) +
                           static_cast<double>(ties.size()) / 2;
  }
  return concordantPairCount / static_cast<double>(positives.size()) /
         static_cast<double>(negatives.size());
}

}  // namespace lockstep
