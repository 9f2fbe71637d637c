#include "results/timeline.h"

#include <fstream>

#include "protocol/file_names.h"
#include "protocol/json.h"

namespace lockstep {

NLOHMANN_JSON_SERIALIZE_ENUM(EventKind,
                             {{EventKind::Change, "change"}, {EventKind::Failure, "failure"}})
LOCKSTEP_JSON_FIELDS(TimelineEvent, requiredKey("time", self.time), requiredKey("kind", self.kind),
                     requiredKey("message", self.message))
LOCKSTEP_JSON_FIELDS(TimelineInterval, requiredKey("begin", self.begin),
                     requiredKey("end", self.end), requiredKey("workers", self.workers))

Timeline::Timeline(const Path& directory) : file_(directory / kTimelineFile) {}

void Timeline::append(const TimelineEvent& event) {
  file_.append(toJsonString(event) + "\n");
}

void Timeline::append(const TimelineInterval& interval) {
  file_.append(toJsonString(interval) + "\n");
}

TimelineEntries readTimeline(const Path& directory) {
  TimelineEntries history;
  std::ifstream file(directory / kTimelineFile);
  for (std::string line; getline(file, line);) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    try {
      if (entry.contains("message")) history.events.push_back(entry);
      if (entry.contains("workers")) history.intervals.push_back(entry);
    } catch (const Json::exception&) {
      // The report is still useful without a malformed line.
    }
  }
  return history;
}

}  // namespace lockstep
