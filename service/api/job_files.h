#pragma once

#include "coordinator/job_table.h"

// These functions serve a job's output directory over HTTP. A symbolic link is followed only if
// its target is within that directory.

namespace lockstep {

http::Response listFiles(const Path& directory);
http::Response sendFile(const Path& directory, const std::string& name);
// If `followedJob` is not null, the response keeps streaming until that job has stopped.
http::Response sendLog(const Path& directory, const JobHandle& followedJob);

}  // namespace lockstep
