#include "telemetry/shared_counters.h"

#include <fcntl.h>

#include <filesystem>

#include "base/error.h"
#include "base/process.h"

namespace lockstep {

SharedCounters::SharedCounters(int workerCount)
    : ownedMemory_(sizeof(Telemetry) * static_cast<size_t>(workerCount)) {}

SharedCounters SharedCounters::attachToPod(int minWorkerCount) {
  const FileDescriptor file(open(getEnvOr(kEnvVar, "").c_str(), O_RDWR | O_CLOEXEC));
  SharedCounters counters(file ? Mapping::fromFile(file, /*writable=*/true) : Mapping());
  if (std::ssize(counters.all()) < minWorkerCount) return SharedCounters(minWorkerCount);
  return counters;
}

std::string SharedCounters::getEnvValue() const {
  return fmt::format("{}/fd/{}", std::filesystem::canonical("/proc/self").string(),
                     ownedMemory_->descriptor().get());
}

}  // namespace lockstep
