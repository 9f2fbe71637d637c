#pragma once

#include <span>

#include "protocol/messages.h"
#include "results/line_log.h"

namespace lockstep {

// Returns nullopt if `line` is not a step record.
std::optional<StepRecord> parseStepLine(const std::string& line);

// Appends to metrics.jsonl. Each step is written once, however often it is reported or recomputed.
class StepLog {
 public:
  explicit StepLog(const Path& directory);

  // Returns the last record, whose step is 0 if the log is empty.
  const StepRecord& last() const { return last_; }
  void append(std::span<const StepRecord> records);
  // Flushes the file to disk. It may be called while another thread appends.
  void sync() { file_.sync(); }

 private:
  LineLog file_;
  StepRecord last_;
};

}  // namespace lockstep
