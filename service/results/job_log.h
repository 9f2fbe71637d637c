#pragma once

#include "base/file.h"

namespace lockstep {

// Appends `message`, with a timestamp, to job.log. The job's pods write to the same file.
void appendToJobLog(const Path& directory, std::string_view message);

// Appends complete lines of a pod's output to job.log.
void appendOutputToJobLog(const Path& directory, std::string_view lines);

}  // namespace lockstep
