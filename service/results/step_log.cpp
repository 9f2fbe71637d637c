#include "results/step_log.h"

#include <iterator>

#include "base/error.h"
#include "protocol/file_names.h"

namespace lockstep {

std::optional<StepRecord> parseStepLine(const std::string& line) try {
  return decode<StepRecord>(line);
} catch (const InputError&) {
  return std::nullopt;
}

StepLog::StepLog(const Path& directory) : file_(directory / kStepLogFile) {
  file_.searchBackwards([this](const std::string& line) {
    last_ = parseStepLine(line).value_or(StepRecord());
    return last_.step > 0;
  });
}

void StepLog::append(std::span<const StepRecord> records) {
  StepRecord last = last_;
  std::string lines;
  for (const StepRecord& record : records) {
    if (record.step <= last.step) continue;
    last = record;
    lines += fmt::format(R"({{"step":{},"time":{:.6f},"loss":{:.9g},"workers":{},"generation":{}}})"
                         "\n",
                         record.step, record.time, record.loss, record.workers, record.generation);
  }
  if (!lines.empty()) file_.append(lines);
  last_ = last;
}

}  // namespace lockstep
