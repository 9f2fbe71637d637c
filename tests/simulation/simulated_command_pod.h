#pragma once

#include "simulation/simulated_pod.h"

namespace lockstep::simulation {

// A pod of a job that sets spec.command. Its process behaves like a torchrun script: it makes
// progress only while all ranks of its Attempt run, and times out if a rank is missing.
class SimulatedCommandPod final : public SimulatedPod {
 public:
  SimulatedCommandPod(World& world, int number)
      : SimulatedPod(world, number), report_{.pod = number, .workers = {{.worker = id}}} {}

  void tick() override;
  void kill() override;

 private:
  void runProcess();
  void stopProcess();
  void sendReport();
  void applyCommand(const PodCommand& command, int coordinatorStartCount);

  PodReport report_;
  Attempt* attempt_ = nullptr;
  bool isStopping_ = false;
  TimePoint lastProgressAt_;
  int64_t requestCount_ = 0;
  TimePoint requestDeadline_;
};

}  // namespace lockstep::simulation
