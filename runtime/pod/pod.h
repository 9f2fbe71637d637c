#pragma once

#include <csignal>
#include <optional>
#include <vector>

#include "base/memory.h"
#include "base/process.h"
#include "http/server.h"
#include "pod/file_transfer.h"
#include "pod/worker_launch.h"
#include "telemetry/shared_counters.h"

namespace lockstep {

// Starts the workers that the environment variables specify, serves their metrics, and waits for
// them to exit.
class Pod {
 public:
  Pod();

  // Returns when all workers have exited. The result is false if one of them crashed.
  bool run();

 private:
  bool superviseWorkers(const std::vector<WorkerLaunch>& launches);
  http::Response serveMetrics(const http::Request& request) const;

  SignalQueue signals_{SIGTERM, SIGINT};
  http::Endpoint coordinator_;
  std::string job_;
  int podIndex_;
  SharedCounters counters_;
  std::optional<http::Server> metrics_;
  std::optional<PvcMirror> mirror_;  // Copies the status and the logs to the output PVC, if any.
  std::string address_;
};

}  // namespace lockstep
