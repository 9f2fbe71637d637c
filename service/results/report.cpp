#include "results/report.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "protocol/file_names.h"
#include "results/chart.h"
#include "results/line_log.h"
#include "results/step_log.h"

namespace lockstep {
namespace {

constexpr std::string_view kStyle =
#include "embedded/report.css.inc"
    ;

struct Curves {
  std::vector<Point> loss;
  std::vector<Point> samplesPerSecond;
};

// Each point of the loss curve is the mean over a run of consecutive log lines.
Curves readCurves(const Path& directory, double samplesPerStep) {
  Curves curves;
  std::optional<StepRecord> previous;
  for (const std::vector<std::string>& lines : sampleLines(directory / kStepLogFile, 400, 32)) {
    StepRecord record;
    double lossSum = 0;
    int count = 0;
    for (const std::string& line : lines) {
      const std::optional<StepRecord> parsed = parseStepLine(line);
      if (!parsed) continue;
      record = *parsed;
      lossSum += record.loss;
      ++count;
    }
    if (count == 0) continue;
    curves.loss.push_back({record.time, lossSum / count});
    if (previous && record.time > previous->time) {
      const double rate = samplesPerStep * static_cast<double>(record.step - previous->step) /
                          (record.time - previous->time);
      curves.samplesPerSecond.push_back({previous->time, rate});
      curves.samplesPerSecond.push_back({record.time, rate});
    }
    previous = record;
  }
  return curves;
}

std::string renderSummary(const JobStatus& status) {
  std::string items;
  const auto add = [&](std::string_view name, const std::string& value) {
    items += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  add("Step", fmt::format("{} of {}", status.step, status.totalSteps));
  if (status.loss) add("Loss", fmt::format("{:.4g}", *status.loss));
  if (const auto& validation = status.validation) {
    if (validation->loss) add("Validation loss", fmt::format("{:.4g}", *validation->loss));
    if (validation->accuracy) add("Accuracy", fmt::format("{:.2f}%", 100 * *validation->accuracy));
    if (validation->auc) add("AUC", fmt::format("{:.4f}", *validation->auc));
  }
  add("Samples per second", fmt::format("{:.0f}", status.samplesPerSecond));
  add("Restarts", std::to_string(status.restarts));
  const Condition& condition = status.conditions.front();
  return fmt::format("<p>{}: {}.</p><dl>{}</dl>", condition.type, escapeHtml(condition.message),
                     items);
}

std::string renderWorkerTable(const JobStatus& status) {
  std::string rows;
  for (const WorkerStatus& worker : status.workers) {
    const TimeBreakdown& time = worker.seconds;
    rows += fmt::format("<tr><td>{}<td>{}<td>{}<td>{}", worker.rank, worker.pod,
                        escapeHtml(worker.host), worker.samples);
    for (const double seconds : {time.data, time.compute, time.update, time.wait}) {
      rows += fmt::format("<td>{:.2f} s", seconds);
    }
    rows += fmt::format("<td>{}\n", formatBytes(static_cast<double>(worker.communication.bytes)));
  }
  return "<h2>Workers of the last generation</h2><table><tr><th>Rank<th>Pod<th>Host<th>Samples"
         "<th>Data<th>Compute<th>Update<th>Wait<th>Sent\n" +
         rows + "</table>";
}

std::string renderEventTable(const std::vector<TimelineEvent>& events, double beginTime) {
  std::string rows;
  for (const TimelineEvent& event : events) {
    rows += fmt::format("<tr{}><td>{:.2f} s<td>{}\n",
                        event.kind == EventKind::Failure ? R"( class="failure")" : "",
                        event.time - beginTime, escapeHtml(event.message));
  }
  return "<h2>Events</h2><table>" + rows + "</table>";
}

}  // namespace

void writeReport(const Path& directory, const std::string& name, const JobStatus& status,
                 double samplesPerStep) {
  const Curves curves = readCurves(directory, samplesPerStep);
  const TimelineEntries history = readTimeline(directory);
  std::vector<double> times;
  times.append_range(history.events | std::views::transform(&TimelineEvent::time));
  times.append_range(curves.loss | std::views::transform(&Point::time));
  if (times.empty()) times.push_back(0);
  const auto [beginTime, endTime] = std::ranges::minmax(times);

  Chart chart(beginTime, endTime);
  chart.addCurve("Loss", curves.loss);
  chart.addCurve("Samples per second", curves.samplesPerSecond);
  chart.addTimeBreakdowns(history.intervals);
  replaceFile(
      directory / kReportFile,
      fmt::format("<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
                  "<meta name=\"viewport\" content=\"width=device-width\">"
                  "<title>{0}</title><style>{1}</style>\n<h1>{0}</h1>{2}\n{3}\n{4}\n{5}\n",
                  escapeHtml(name), kStyle, renderSummary(status), chart.renderSvg(history.events),
                  renderWorkerTable(status), renderEventTable(history.events, beginTime)),
      Durability::SurvivesCrash);
}

}  // namespace lockstep
