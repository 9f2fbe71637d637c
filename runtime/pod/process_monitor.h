#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "base/clock.h"

namespace lockstep {

// Samples the descendants of this process in /proc.
class ProcessMonitor {
 public:
  struct Descendant {
    std::string name;
    uint64_t cpuTicks = 0;
    // How long it has been stopped by a signal, such as SIGSTOP. A debugger's stop does not count.
    Duration stoppedFor{};
    TimePoint sampledAt;
    bool isStopped = false;
  };

  // Updates descendants(). Returns the arguments of each program that has started since the last
  // call, preceded by its PET_* variables as NAME=VALUE.
  std::vector<std::vector<std::string>> sample(TimePoint now);

  const std::map<pid_t, Descendant>& descendants() const { return descendants_; }

 private:
  std::map<pid_t, Descendant> descendants_;
};

}  // namespace lockstep
