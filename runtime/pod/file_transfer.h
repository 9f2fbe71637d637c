#pragma once

#include <thread>

#include "coordinator_client/coordinator_client.h"

// File transfers for a pod that shares no file system with the coordinator.

namespace lockstep {

// Downloads the job's uploaded input files into `directory`.
void downloadUploadedInputs(const http::Endpoint& coordinator, const Path& directory);

// Copies status.json, report.html and the logs from the coordinator to the output PVC. Destroy it
// after the workers have exited; the destructor waits up to 10 s for the final status.
class PvcMirror {
 public:
  PvcMirror(const http::Endpoint& coordinator, Path directory, int pod);

 private:
  void run(const std::stop_token& stop);
  // Returns true when the coordinator has no further updates.
  bool update();

  CoordinatorClient client_;
  Path directory_;
  int pod_;
  std::jthread thread_;
};

}  // namespace lockstep
