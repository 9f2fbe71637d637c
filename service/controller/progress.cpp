#include "controller/progress.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr double kRateWindowSeconds = 3;
constexpr double kStragglerWindowSeconds = 2;

TimeBreakdown makeTimeBreakdown(const WorkerCounters& counters) {
  const auto [data, compute, wait, update] = counters.phaseSeconds;
  return {data, compute, wait, update};
}

CommunicationStats makeCommunicationStats(const WorkerCounters& counters) {
  const auto operations = static_cast<double>(std::max<uint64_t>(counters.operations, 1));
  return {counters.operations, counters.bytesSent, 1e3 * counters.communicationSeconds / operations,
          computeCompressionRatio(counters.bytesBeforeCodec, counters.bytesAfterCodec)};
}

// Returns the rank whose busy time is over 1.5 times the median, if the median rank spends over a
// quarter of its time waiting.
std::optional<int> findStraggler(const std::vector<TimeBreakdown>& byRank) {
  constexpr double kSlowdownFactor = 1.5;
  constexpr double kMinWaitFraction = 0.25;
  if (byRank.size() < 2) return std::nullopt;
  const auto slowest = std::ranges::max_element(byRank, {}, &TimeBreakdown::busy);
  std::vector<TimeBreakdown> sorted = byRank;
  std::ranges::sort(sorted, {}, &TimeBreakdown::busy);
  const TimeBreakdown& median = sorted[(sorted.size() - 1) / 2];
  if (slowest->busy() > kSlowdownFactor * median.busy() &&
      median.wait > kMinWaitFraction * median.total()) {
    return static_cast<int>(slowest - byRank.begin());
  }
  return std::nullopt;
}

}  // namespace

TimeBreakdowns subtractTimeBreakdowns(const TimeBreakdowns& before, const TimeBreakdowns& now) {
  TimeBreakdowns spent;
  for (const auto& [worker, total] : now) {
    if (!before.contains(worker)) continue;
    const TimeBreakdown& old = before.at(worker);
    spent[worker] = {total.data - old.data, total.compute - old.compute, total.wait - old.wait,
                     total.update - old.update};
  }
  return spent;
}

void ProgressTracker::recordReport(const WorkerReport& report) {
  if (report.epoch.steps > 0) epoch_ = report.epoch;
  WorkerInfo& info = workers_[report.worker];
  const auto& [host, pid, metricsUrl] = report.process;
  info.process = {host.substr(0, kMaxNameBytes), pid, metricsUrl.substr(0, kMaxNameBytes)};
  // Reports use several connections, and may arrive out of order.
  if (makeTimeBreakdown(report.counters).total() >= makeTimeBreakdown(info.counters).total()) {
    info.counters = report.counters;
  }
  const StepRecord& finished = report.finished;
  if (finished.step <= lastRecord_.step || finished.workers == 0) return;
  lastRecord_ = finished;
  if (!firstRecord_) firstRecord_ = finished;
  recentRecords_.push_back(finished);
  while (recentRecords_.size() > 2 && recentRecords_[1].time < finished.time - kRateWindowSeconds) {
    recentRecords_.pop_front();
  }
}

void ProgressTracker::beginGeneration(const Generation& generation, double unixTime) {
  generation_ = generation;
  if (generation.source != StateSource::Member) {
    if (generation.start.step != lastRecord_.step) lastRecord_ = {.step = generation.start.step};
    recentRecords_ = {{.step = lastRecord_.step, .time = unixTime}};
    if (!firstRecord_ || firstRecord_->step > lastRecord_.step)
      firstRecord_ = recentRecords_.front();
  }
  straggler_.reset();
  windowStartTotals_.clear();
}

void ProgressTracker::rollBackTo(int64_t step) {
  if (step < lastRecord_.step) lastRecord_ = {.step = step};
}

TimeBreakdowns ProgressTracker::getMemberTimeBreakdowns() const {
  TimeBreakdowns breakdowns;
  for (const MemberInfo& member : generation_.members) {
    const auto info = workers_.find(member.worker);
    if (info != workers_.end())
      breakdowns[member.worker] = makeTimeBreakdown(info->second.counters);
  }
  return breakdowns;
}

void ProgressTracker::updateStraggler(double unixTime) {
  if (unixTime - windowStartTime_ < kStragglerWindowSeconds && !windowStartTotals_.empty()) return;
  const TimeBreakdowns now = getMemberTimeBreakdowns();
  std::vector<TimeBreakdown> byRank;
  for (const auto& [worker, spent] : subtractTimeBreakdowns(windowStartTotals_, now)) {
    byRank.push_back(spent);
  }
  if (byRank.size() == generation_.members.size()) {
    // Workers record a step phase's time only when it ends, so a window must span several steps.
    if (lastRecord_.step < windowStartStep_ + 4) return;
    straggler_ = findStraggler(byRank);
  }
  windowStartTime_ = unixTime;
  windowStartStep_ = lastRecord_.step;
  windowStartTotals_ = now;
}

double ProgressTracker::samplesPerStep() const {
  return static_cast<double>(epoch_.samples) /
         static_cast<double>(std::max<int64_t>(epoch_.steps, 1));
}

double ProgressTracker::computeThroughputSince(const StepRecord& earlier) const {
  if (lastRecord_.time <= earlier.time) return 0;
  return static_cast<double>(lastRecord_.step - earlier.step) * samplesPerStep() /
         (lastRecord_.time - earlier.time);
}

void ProgressTracker::populateStatus(const TrainingSpec& training, bool isFinished,
                                     JobStatus& status) const {
  // No worker has reported since `lockstep serve` restarted, so the stored status is left
  // unchanged.
  if (workers_.empty()) return;
  status.step = lastRecord_.step;
  if (epoch_.steps > 0) status.totalSteps = training.totalSteps(epoch_.steps);
  status.loss = lastRecord_.workers > 0 ? std::optional(lastRecord_.loss) : std::nullopt;
  status.samplesPerSecond =
      firstRecord_ ? computeThroughputSince(isFinished ? *firstRecord_ : recentRecords_.front())
                   : 0;
  status.secondsLeft.reset();
  if (!isFinished && status.samplesPerSecond > 0) {
    status.secondsLeft =
        static_cast<double>(std::max<int64_t>(status.totalSteps - status.step, 0)) *
        samplesPerStep() / status.samplesPerSecond;
  }
  status.generation = generation_.number;
  status.straggler = isFinished ? std::nullopt : straggler_;

  WorkerCounters totals;
  for (const auto& [worker, info] : workers_) {
    totals.operations += info.counters.operations;
    totals.bytesSent += info.counters.bytesSent;
    totals.communicationSeconds += info.counters.communicationSeconds;
    totals.bytesBeforeCodec += info.counters.bytesBeforeCodec;
    totals.bytesAfterCodec += info.counters.bytesAfterCodec;
  }
  status.communication = makeCommunicationStats(totals);

  status.workers.clear();
  for (int rank = 0; rank < std::ssize(generation_.members); ++rank) {
    const auto info = workers_.find(generation_.members[rank].worker);
    if (info == workers_.end()) continue;
    const auto& [process, counters] = info->second;
    status.workers.push_back({rank, info->first.pod, process.host, process.pid, process.metricsUrl,
                              counters.samples, makeTimeBreakdown(counters),
                              makeCommunicationStats(counters)});
  }
}

}  // namespace lockstep
