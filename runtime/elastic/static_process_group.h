#pragma once

#include "collective/communicator.h"

namespace lockstep {

// Returns this process's counters: its slot in the pod's shared memory if it runs in a job, and
// otherwise private counters.
Telemetry& getProcessTelemetry();

// A fixed-size process group that rendezvouses through a caller's store, without a coordinator. It
// uses shared memory if all ranks are on one host, and Gloo otherwise.
struct StaticProcessGroup {
  struct Options {
    int rank;
    int size;
    Duration timeout;
    std::string masterAddress;  // If not empty, the address of a host that every rank can reach.
    bool recordsTelemetry = true;
  };

  StaticProcessGroup(Store& store, const Options& options);

  std::unique_ptr<Device> device = openCpuDevice();
  Communicator communicator;
};

}  // namespace lockstep
