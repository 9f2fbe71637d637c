#include "results/chart.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr double kWidth = 1000;
constexpr double kLeft = 110;
constexpr double kRight = 980;
constexpr double kCurveHeight = 130;
constexpr double kRowHeight = 26;
constexpr size_t kMaxWorkerRows = 256;

// Returns the smallest step of 1, 2 or 5 times a power of ten that divides `range` into at most
// `maxTickCount` intervals.
double chooseTickStep(double range, double maxTickCount) {
  const double power = std::pow(10, std::floor(std::log10(range / maxTickCount)));
  for (const double factor : {1, 2, 5}) {
    if (range / (factor * power) <= maxTickCount) return factor * power;
  }
  return 10 * power;
}

}  // namespace

std::string escapeHtml(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    const bool isSpecial = std::string_view("&<>\"'").contains(character);
    escaped += isSpecial ? fmt::format("&#{};", int{character}) : std::string(1, character);
  }
  return escaped;
}

Chart::Chart(double beginTime, double endTime)
    : beginTime_(beginTime), seconds_(std::max(endTime - beginTime, 1e-3)) {}

template <typename... Args>
void Chart::appendShape(fmt::format_string<Args...> format, Args&&... args) {
  shapes_ += fmt::format(format, std::forward<Args>(args)...);
}

double Chart::getX(double time) const {
  return kLeft + (kRight - kLeft) * std::clamp((time - beginTime_) / seconds_, 0.0, 1.0);
}

void Chart::beginPanel(const std::string& title) {
  appendShape(R"(<text class="title" x="0" y="{}">{}</text>)", y_ + 26, title);
  y_ += 42;
}

void Chart::addCurve(const std::string& title, const std::vector<Point>& points) {
  if (points.empty()) return;
  beginPanel(title);
  const double highest = std::max(std::ranges::max(points, {}, &Point::value).value, 1e-30);
  const double step = chooseTickStep(highest, 4);
  const auto lines = static_cast<int>(std::ceil(highest / step));
  const auto getY = [&](double value) { return y_ + kCurveHeight * (1 - value / (lines * step)); };
  for (int line = 0; line <= lines; ++line) {
    appendShape(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text class="label" x="{3}" y="{1:.1f}">{4:.7g}</text>)",
        kLeft, getY(line * step), kRight, kLeft - 8, line * step);
  }
  appendShape(R"(<polyline class="curve" points=")");
  for (const Point& point : points) {
    appendShape("{:.1f},{:.1f} ", getX(point.time), getY(point.value));
  }
  appendShape("\"/>\n");
  y_ += kCurveHeight;
}

void Chart::addTimeBreakdowns(const std::vector<TimelineInterval>& intervals) {
  if (intervals.empty()) return;
  beginPanel(R"(Time of each worker: <tspan class="data">data</tspan>, )"
             R"(<tspan class="compute">compute</tspan>, <tspan class="update">update</tspan>, )"
             R"(<tspan class="wait">wait</tspan>)");
  std::map<WorkerId, std::vector<const TimelineInterval*>> rows;
  for (const TimelineInterval& interval : intervals) {
    for (const auto& [worker, breakdown] : interval.workers) {
      if (rows.size() < kMaxWorkerRows || rows.contains(worker)) rows[worker].push_back(&interval);
    }
  }
  for (const auto& [worker, row] : rows) {
    appendShape(R"(<text class="label" x="{}" y="{}">{}</text>)", kLeft - 8, y_ + kRowHeight / 2,
                describe(worker));
    for (const TimelineInterval* interval : row) {
      const TimeBreakdown& breakdown = interval->workers.at(worker);
      double top = y_ + kRowHeight;
      for (const auto& [phase, seconds] : {std::pair("data", breakdown.data),
                                           {"compute", breakdown.compute},
                                           {"update", breakdown.update},
                                           {"wait", breakdown.wait}}) {
        if (seconds <= 0) continue;
        const double height = kRowHeight * seconds / breakdown.total();
        top -= height;
        appendShape(R"(<path class="{}" d="M{:.1f} {:.1f}H{:.1f}v{:.1f}H{:.1f}"/>)", phase,
                    getX(interval->begin), top, getX(interval->end), height, getX(interval->begin));
      }
    }
    y_ += kRowHeight + 4;
  }
}

std::string Chart::renderSvg(const std::vector<TimelineEvent>& events) {
  for (const TimelineEvent& event : events) {
    appendShape(R"(<path class="{}" d="M{:.1f} 34V{}"><title>{}</title></path>)",
                event.kind == EventKind::Failure ? "failure" : "change", getX(event.time), y_,
                escapeHtml(event.message));
  }
  const auto smallUnit = seconds_ > 600 ? std::pair("min", 60) : std::pair("s", 1);
  const auto [unit, unitSeconds] = seconds_ > 36000 ? std::pair("h", 3600) : smallUnit;
  const double step = chooseTickStep(seconds_ / unitSeconds, 10);
  for (int tick = 0; tick * step * unitSeconds <= seconds_; ++tick) {
    appendShape(R"(<text class="tick" x="{:.1f}" y="{}">{:g} {}</text>)",
                getX(beginTime_ + tick * step * unitSeconds), y_ + 20, tick * step, unit);
  }
  return fmt::format(
      R"(<svg viewBox="0 0 {} {}" role="img" aria-label="The job over time">{}</svg>)", kWidth,
      y_ + 30, shapes_);
}

}  // namespace lockstep
