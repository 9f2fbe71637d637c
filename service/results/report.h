#pragma once

#include "base/file.h"
#include "protocol/status.h"

namespace lockstep {

// Writes report.html from the step log and the timeline in `directory`.
void writeReport(const Path& directory, const std::string& name, const JobStatus& status,
                 double samplesPerStep);

}  // namespace lockstep
