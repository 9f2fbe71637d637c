// lockstep-pod is the entry point of a pod.

#include <cstdlib>

#include "base/log.h"
#include "pod/pod.h"

int main() try {
  // By default an idle OpenMP thread spins for milliseconds, on a core that the worker's other
  // threads may need. On a loaded host, that makes a step about 100 times slower. So limit the
  // spinning in the native trainer's workers, which inherit this environment.
  if (lockstep::getEnvOr(lockstep::kLauncherEnvVar, "") != "command") {
    setenv("GOMP_SPINCOUNT", "1000", /*replace=*/0);
  }
  if (const char* directory = std::getenv(lockstep::kUploadDirectoryEnvVar)) {
    // PID 1 in a container receives only the signals for which it has installed a handler.
    std::signal(SIGTERM, [](int /*number*/) { std::_Exit(EXIT_SUCCESS); });
    lockstep::downloadUploadedInputs(lockstep::getCoordinatorEndpoint(), directory);
    std::signal(SIGTERM, SIG_DFL);
  }
  return lockstep::Pod().run() ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  lockstep::logLine("lockstep-pod: {}", error.what());
  return EXIT_FAILURE;
}
