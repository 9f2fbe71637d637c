#include "pod/worker_launch.h"

#include "base/file.h"
#include "base/machine.h"
#include "protocol/messages.h"

namespace lockstep {
namespace {

WorkerLaunch planMpiLaunch(const Path& worker, int workers) {
  return {.command = {.arguments = {"mpirun", "-n", std::to_string(workers), "--oversubscribe",
                                    "--bind-to", "none", "--allow-run-as-root", "--stdin", "none",
                                    worker},
                      // All ranks are on this host, so mpirun needs neither ssh nor a network.
                      .environment = {{"OMPI_MCA_plm", "isolated"},
                                      {"OMPI_MCA_orte_execute_quiet", "1"},
                                      {"OMPI_MCA_pml", "ob1"},
                                      {"OMPI_MCA_btl", "self,vader"},
                                      {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                      {"OMPI_MCA_mpi_yield_when_idle",
                                       workers > getUsableCoreCount() ? "1" : "0"}}},
          .workers = workers,
          // mpirun forwards SIGUSR1. After SIGTERM it would kill the ranks within a second.
          .stopSignal = SIGUSR1};
}

}  // namespace

std::vector<WorkerLaunch> planLaunches(const std::string& launcher, int workers) {
  const Path worker = getInstalledPath("bin/lockstep-worker");
  if (launcher == "mpi" && !isUnderMpirun()) return {planMpiLaunch(worker, workers)};
  const int workersPerProcess = launcher == "mpi" || launcher == "threads" ? workers : 1;
  std::vector<WorkerLaunch> launches;
  for (int first = 0; first < workers; first += workersPerProcess) {
    launches.push_back(
        {{{worker}, {{kWorkerEnvVar, std::to_string(first)}}}, first, workersPerProcess});
  }
  return launches;
}

}  // namespace lockstep
