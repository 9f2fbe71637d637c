#pragma once

#include <optional>

#include "base/process.h"

namespace lockstep {

// The state directory of `lockstep serve`. It is empty or unset unless that command runs the job.
constexpr const char* kStateDirectoryEnvVar = "LOCKSTEP_STATE_DIRECTORY";

// Workers need their coordinator to save a checkpoint, but a host shutdown may stop `lockstep
// serve` first. This class then runs `lockstep serve --drain` in its place.
class DrainServiceLauncher {
 public:
  // Call it whenever a draining (gracefully exiting) worker cannot reach its coordinator. It does
  // not block.
  void ensureRunning();

 private:
  std::optional<Process> service_;
  TimePoint nextStartTime_;
};

}  // namespace lockstep
