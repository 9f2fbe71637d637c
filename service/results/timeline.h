#pragma once

#include <map>

#include "protocol/status.h"
#include "results/line_log.h"

namespace lockstep {

enum class EventKind : uint8_t { Change, Failure };

struct TimelineEvent {
  double time = 0;
  EventKind kind = EventKind::Change;
  std::string message;
};

// Records how each worker spent the time between the Unix times `begin` and `end`.
struct TimelineInterval {
  double begin = 0;
  double end = 0;
  std::map<WorkerId, TimeBreakdown> workers;
};

struct TimelineEntries {
  std::vector<TimelineEvent> events;
  std::vector<TimelineInterval> intervals;
};

// Appends to timeline.jsonl, which holds the events and time breakdowns that report.html shows.
class Timeline {
 public:
  explicit Timeline(const Path& directory);

  void append(const TimelineEvent& event);
  void append(const TimelineInterval& interval);

 private:
  LineLog file_;
};

// Reads timeline.jsonl, and skips malformed lines.
TimelineEntries readTimeline(const Path& directory);

}  // namespace lockstep
