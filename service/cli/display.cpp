#include "cli/display.h"

#include <algorithm>

#include "base/log.h"

namespace lockstep {

std::string describeProgress(const JobStatus& status) {
  std::string text = fmt::format("step {}/{}", status.step, status.totalSteps);
  if (status.loss) {
    text += fmt::format("  loss {:.4f}  {:.0f} samples/s", *status.loss, status.samplesPerSecond);
  }
  if (status.secondsLeft) text += fmt::format("  {} left", formatSeconds(*status.secondsLeft));
  return text;
}

std::vector<std::string> describeResults(const JobStatus& status) {
  std::vector<std::string> lines;
  if (const auto& validation = status.validation) {
    lines.push_back(fmt::format(
        "Validation on {} samples: loss {}{}.", validation->samples,
        validation->loss ? fmt::format("{:.4f}", *validation->loss) : "not finite",
        validation->accuracy ? fmt::format(", accuracy {:.2f}%", 100 * *validation->accuracy)
                             : ""));
    if (validation->auc) lines.back() += fmt::format(" AUC {:.4f}.", *validation->auc);
  }
  if (status.workers.empty()) return lines;
  lines.emplace_back("  rank   data  compute   wait  update  collectives       sent    average");
  for (const WorkerStatus& worker : status.workers) {
    const TimeBreakdown& time = worker.seconds;
    const double percent = 100 / std::max(time.total(), 1e-9);
    lines.push_back(
        fmt::format("  {:>4} {:>5.0f}% {:>7.0f}% {:>5.0f}% {:>6.0f}% {:>12} {:>10} {:>7.3f} ms",
                    worker.rank, time.data * percent, time.compute * percent, time.wait * percent,
                    time.update * percent, worker.communication.operations,
                    formatBytes(static_cast<double>(worker.communication.bytes)),
                    worker.communication.averageMs));
  }
  return lines;
}

std::string describeStopReason(const JobStatus& status) {
  if (status.phase == Phase::Failed) return "failed: " + status.conditions.front().message;
  return fmt::format("suspended at step {}", status.step);
}

void ProgressDisplay::show(const JobStatus& status) {
  if (!status.secondsLeft) return;
  if (isLogTerminal()) {
    constexpr int64_t kBarWidth = 14;
    const int64_t done = std::min(kBarWidth, kBarWidth * status.step / status.totalSteps);
    drawProgressLine(
        fmt::format("{:━<{}}{:·<{}} {}", "", done, "", kBarWidth - done, describeProgress(status)));
  } else if (Clock::now() >= nextLogTime_) {
    nextLogTime_ = Clock::now() + 5s;
    writeLogLine(describeProgress(status));
  }
}

void showSummary(const JobStatus& status, double seconds) {
  if (status.samplesPerSecond > 0) {
    logLine("Trained to step {} in {}, at {:.0f} samples/s.", status.step, formatSeconds(seconds),
            status.samplesPerSecond);
  } else if (status.totalSteps == 0) {
    logLine("The command completed successfully in {}.", formatSeconds(seconds));
    return;
  } else {
    logLine("The job had already reached its last step, {}.", status.step);
  }
  for (const std::string& line : describeResults(status)) writeLogLine(line);
}

}  // namespace lockstep
