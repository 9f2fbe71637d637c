#include "results/job_log.h"

#include "base/clock.h"
#include "base/log.h"
#include "protocol/file_names.h"

namespace lockstep {

void appendToJobLog(const Path& directory, std::string_view message) {
  appendOutputToJobLog(directory, fmt::format("{} {}\n", formatTime(getUnixSeconds()), message));
}

void appendOutputToJobLog(const Path& directory, std::string_view lines) {
  OutputFile(directory / kLogFile, OutputFile::Mode::Append).write(lines);
}

}  // namespace lockstep
