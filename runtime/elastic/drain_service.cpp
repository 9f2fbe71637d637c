#include "elastic/drain_service.h"

#include "base/file.h"
#include "base/log.h"

namespace lockstep {

void DrainServiceLauncher::ensureRunning() try {
  // Several workers may each start `lockstep serve --drain`. One process keeps running, and the
  // others exit immediately with status 0, which does not count as a failure.
  constexpr Duration kRestartInterval = 500ms;
  constexpr Duration kFailureBackoff = 5s;
  const Path stateDirectory = getEnvOr(kStateDirectoryEnvVar, "");
  if (stateDirectory.empty() || (service_ && !service_->tryWait())) return;
  if (service_ && service_->wait().code > 0) nextStartTime_ = Clock::now() + kFailureBackoff;
  service_.reset();
  if (Clock::now() < nextStartTime_) return;
  nextStartTime_ = Clock::now() + kFailureBackoff;
  const OutputFile log(stateDirectory / "drain.log", OutputFile::Mode::Append);
  // The process may outlive this worker, because it serves all other workers too.
  service_ = Process::start({.arguments = {getInstalledPath("bin/lockstep"), "serve", "--drain",
                                           "--state", stateDirectory},
                             .output = &log.descriptor(),
                             .diesWithParent = false});
  nextStartTime_ = Clock::now() + kRestartInterval;
} catch (const std::exception& error) {
  logLine("lockstep-worker: cannot start `lockstep serve --drain`: {}", error.what());
}

}  // namespace lockstep
