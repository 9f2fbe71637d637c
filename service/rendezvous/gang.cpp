#include "rendezvous/gang.h"

#include <algorithm>
#include <ranges>

namespace lockstep {

const PodReport* Gang::findCurrentReport(int pod) const {
  const auto found = reports_.find(pod);
  return found != reports_.end() && found->second.attempt == attempt_ ? &found->second : nullptr;
}

void Gang::recoverAttempt() {
  for (const auto& [pod, report] : reports_) {
    if (report.attempt > attempt_) {
      attempt_ = report.attempt;
      size_ = report.pods;
      ranks_.clear();
      stage_ = Stage::Running;
    }
    if (report.attempt == attempt_ && attempt_ > 0) ranks_.try_emplace(pod, report.rank);
  }
}

void Gang::advance(const Config& config, TimePoint now) {
  if (hasSucceeded()) return;
  std::erase_if(reports_,
                [&](const auto& entry) { return !config.responsivePods.contains(entry.first); });
  recoverAttempt();
  // After a coordinator restart, pods that have not reported yet may belong to the current attempt
  // (one launch of the command on all pods), so it is too early to treat them as lost.
  const bool expectsMoreReports =
      std::ssize(ranks_) < size_ && reports_.size() < config.responsivePods.size();
  if (stage_ == Stage::Running && isTrainingComplete(config)) {
    usesElasticLoop_ = true;
    checkAttemptAfterTraining(config);
  } else if (stage_ == Stage::Running && !expectsMoreReports) {
    usesElasticLoop_ = usesElasticLoop_ || std::ranges::any_of(reports_ | std::views::values,
                                                               &PodReport::usesElasticLoop);
    usesElasticLoop_ ? assignElasticRanks() : checkStaticAttempt();
  }
  if (stage_ == Stage::Stopping) finishStopping();
  if (stage_ == Stage::ReplacingPods) finishReplacingPods(config);
  if (stage_ == Stage::Idle) startIfReady(config, now);
}

void Gang::checkStaticAttempt() {
  int healthyCount = 0;
  int succeededCount = 0;
  bool hasNewPod = false;
  for (const int pod : reports_ | std::views::keys) {
    const PodReport* report = findCurrentReport(pod);
    succeededCount += report != nullptr && report->hasSucceeded ? 1 : 0;
    if (!isActive(pod)) continue;
    hasNewPod = hasNewPod || !ranks_.contains(pod);
    const bool hasStopped = report != nullptr && (!report->failure.empty() ||
                                                  !(report->isRunning || report->hasSucceeded));
    healthyCount += ranks_.contains(pod) && !hasStopped ? 1 : 0;
  }
  if (succeededCount == size_) {
    stage_ = Stage::Succeeded;
  } else if (healthyCount < size_ || hasNewPod) {
    stage_ = Stage::Stopping;
  }
}

void Gang::assignElasticRanks() {
  std::erase_if(ranks_, [&](const auto& entry) { return !reports_.contains(entry.first); });
  for (const int pod : reports_ | std::views::keys) {
    int rank = 0;
    while (std::ranges::contains(ranks_ | std::views::values, rank)) ++rank;
    ranks_.try_emplace(pod, rank);
    size_ = std::max(size_, ranks_.at(pod) + 1);
  }
}

// The pods' reports are checked too, because a restarted coordinator does not know that the final
// model was saved (isModelPublished). Draining (terminating) pods are ignored, because they may
// leave at the last step before the model is saved.
bool Gang::isTrainingComplete(const Config& config) const {
  return config.isModelPublished ||
         std::ranges::any_of(reports_ | std::views::values, [](const PodReport& report) {
           return report.hasFinishedTraining && !report.isDraining;
         });
}

void Gang::checkAttemptAfterTraining(const Config& config) {
  bool hasLostRank = false;
  for (const int pod : config.memberPods) {
    const PodReport* report = findCurrentReport(pod);
    if (report != nullptr && report->hasSucceeded) succeededPods_.insert(pod);
    if (succeededPods_.contains(pod)) continue;
    hasLostRank = hasLostRank || !config.responsivePods.contains(pod) ||
                  (report != nullptr && (!report->isRunning || !report->failure.empty()));
  }
  if (hasLostRank) {
    stage_ = Stage::ReplacingPods;
    for (const int pod : config.memberPods) ranks_.try_emplace(pod, 0);
  } else if (!succeededPods_.empty() && std::ranges::includes(succeededPods_, config.memberPods)) {
    stage_ = Stage::Succeeded;
  }
}

void Gang::finishReplacingPods(const Config& config) {
  const auto isAlive = [&](int pod) { return config.responsivePods.contains(pod); };
  if (std::ranges::any_of(ranks_ | std::views::keys, isAlive)) return;
  succeededPods_.clear();
  isRetryAfterTraining_ = true;
  stage_ = Stage::Idle;
}

void Gang::finishStopping() {
  if (std::ranges::any_of(reports_ | std::views::values, &PodReport::isRunning)) return;
  stage_ = Stage::Idle;
  // If a pod was lost, the resulting errors of its peers do not count as script failures.
  const auto pods = ranks_ | std::views::keys;
  if (std::ranges::count_if(pods, [this](int pod) { return isActive(pod); }) < size_) return;
  const PodReport* first = nullptr;
  for (const int pod : pods) {
    const PodReport* report = findCurrentReport(pod);
    if (report == nullptr || report->failure.empty()) continue;
    if (first == nullptr || report->failedAt < first->failedAt) first = report;
  }
  if (first != nullptr) failure_ = first->failure;
}

void Gang::startIfReady(const Config& config, TimePoint now) {
  // Waiting briefly for late pods avoids restarting the attempt when they arrive.
  constexpr Duration kStartGracePeriod = 3s;
  const auto ready = reports_ | std::views::keys |
                     std::views::filter([this](int pod) { return isActive(pod); }) |
                     std::ranges::to<std::vector>();
  if (std::ssize(ready) < config.minPodCount || !config.canStart || !failure_.empty()) {
    return minPodsReadySince_.reset();
  }
  if (!minPodsReadySince_) minPodsReadySince_ = now;
  if (std::ssize(ready) < config.desiredPodCount && now - *minPodsReadySince_ < kStartGracePeriod) {
    return;
  }

  minPodsReadySince_.reset();
  ++attempt_;
  ranks_.clear();
  for (const int pod : ready) ranks_.emplace(pod, ranks_.size());
  size_ = static_cast<int>(ready.size());
  masterAddress_ = reports_.at(ready.front()).address;
  masterPort_ = reports_.at(ready.front()).freePort;
  stage_ = Stage::Running;
}

std::vector<int> Gang::getPodsByRank() const {
  auto pods = ranks_ | std::views::keys | std::ranges::to<std::vector>();
  std::ranges::sort(pods, {}, [this](int pod) { return ranks_.at(pod); });
  return pods;
}

std::optional<double> Gang::getSecondsSinceStep() const {
  std::optional<double> shortest;
  for (const PodReport& report : reports_ | std::views::values) {
    if (!report.isRunning || report.attempt != attempt_ || !report.secondsSinceStep) continue;
    shortest = std::min(shortest.value_or(*report.secondsSinceStep), *report.secondsSinceStep);
  }
  return shortest;
}

PodCommand Gang::getCommand(int pod) const {
  using enum PodCommand::Kind;
  if (!reports_.contains(pod) || hasSucceeded()) return {Continue};
  const PodReport& report = reports_.at(pod);
  if (stage_ == Stage::ReplacingPods && ranks_.contains(pod)) return {Stop, true};
  if (stage_ != Stage::Running) return {report.isRunning ? Stop : Continue};
  if (report.attempt == attempt_ || !ranks_.contains(pod))
    return {.usesElasticLoop = usesElasticLoop_};
  if (report.isRunning) return {Stop};
  return {Start, usesElasticLoop_, attempt_, ranks_.at(pod), size_, masterAddress_, masterPort_};
}

}  // namespace lockstep
