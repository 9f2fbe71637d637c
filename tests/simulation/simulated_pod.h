#pragma once

#include <csignal>

#include "simulation/simulated_coordinator.h"

namespace lockstep::simulation {

// A pod with one worker, as the controller and the fault injector see it.
class SimulatedPod {
 public:
  SimulatedPod(World& world, int number)
      : id{number, 0},
        world_(world),
        readyAt_(world.now + kTick * world.sampleInt(world.maxStartupTicks)) {}
  virtual ~SimulatedPod() = default;

  // Runs the pod for one tick. It is not called while the pod is frozen, or after it has exited.
  virtual void tick() = 0;
  // Delivers SIGTERM.
  void terminate() { isDraining_ = true; }
  // Delivers SIGKILL.
  virtual void kill() { exit = exit.value_or(ExitStatus{.signal = SIGKILL}); }

  const WorkerId id;
  std::optional<ExitStatus> exit;
  bool isExitVisible = false;
  TimePoint frozenUntil;
  TimePoint disconnectedUntil;  // The pod cannot reach the coordinator before this time.
  int64_t committedStep = -1;   // The latest step that a process group with this pod committed.

 protected:
  // Runs `handleRequest` on the coordinator, and then `handleResponse` on this pod. The request
  // and the response may each be delayed or lost.
  template <typename RequestHandler, typename ResponseHandler>
  void callCoordinator(RequestHandler handleRequest, ResponseHandler handleResponse) {
    if (world_.now < disconnectedUntil) return;
    world_.sendMessage([this, handleRequest = std::move(handleRequest), handleResponse] {
      if (!world_.coordinator) return true;
      if (world_.now < world_.coordinator->frozenUntil) return false;
      world_.sendMessage([this, handleResponse, response = handleRequest(*world_.coordinator)] {
        if (world_.now < frozenUntil) return false;
        if (!exit) handleResponse(response);
        return true;
      });
      return true;
    });
  }

  World& world() const { return world_; }
  bool isDraining() const { return isDraining_; }
  // Returns whether the pod has finished starting up and loading its data.
  bool isReady() const { return world_.now >= readyAt_; }

 private:
  World& world_;
  TimePoint readyAt_;
  bool isDraining_ = false;
};

}  // namespace lockstep::simulation
