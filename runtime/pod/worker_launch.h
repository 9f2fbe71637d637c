#pragma once

#include <csignal>

#include "base/process.h"

namespace lockstep {

// Describes a child process of the pod, and the range of workers that run in it.
struct WorkerLaunch {
  Command command;
  int firstWorker = 0;
  int workers = 1;
  int stopSignal = SIGTERM;
};

// Returns the child processes that run `workers` workers. `launcher` is "processes", "threads" or
// "mpi"; see PodLaunchConfig::launcher.
std::vector<WorkerLaunch> planLaunches(const std::string& launcher, int workers);

}  // namespace lockstep
