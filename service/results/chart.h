#pragma once

#include <map>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "results/timeline.h"

namespace lockstep {

std::string escapeHtml(std::string_view text);

struct Point {
  double time = 0;
  double value = 0;
};

// Renders an SVG image of vertically stacked panels that share one time axis.
class Chart {
 public:
  Chart(double beginTime, double endTime);

  void addCurve(const std::string& title, const std::vector<Point>& points);
  void addTimeBreakdowns(const std::vector<TimelineInterval>& intervals);
  // Draws the time axis and a vertical line for each event, and returns the SVG document.
  std::string renderSvg(const std::vector<TimelineEvent>& events);

 private:
  template <typename... Args>
  void appendShape(fmt::format_string<Args...> format, Args&&... args);
  double getX(double time) const;
  void beginPanel(const std::string& title);

  double beginTime_;
  double seconds_;
  double y_ = 0;
  std::string shapes_;
};

}  // namespace lockstep
