#pragma once

#include "protocol/directory.h"

namespace lockstep {

// Returns the operations that copy the status, the report and the logs from `directory`, the
// operator's own directory for a job, to the job's output PVC, which holds `pvcFiles`. Each call
// copies about 1 MiB of each log. Unless `isFinal` is true, a report of unchanged size is skipped.
FileOps planMirror(const Path& directory, const FileListing& pvcFiles, bool isFinal);

}  // namespace lockstep
