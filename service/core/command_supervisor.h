#pragma once

#include <set>

#include "controller/controller.h"
#include "rendezvous/gang.h"

namespace lockstep {

// Supervises a job that runs a user's `spec.command`. It connects Gang, which starts and stops the
// processes together, to the controller, which counts their failures and applies the restart
// backoff. An attempt is one such run of the processes. The class does no I/O and is not
// thread-safe.
class CommandSupervisor {
 public:
  struct Transition {
    std::string failure;      // The first failure of an attempt that has just ended, if any.
    bool hasChanged = false;  // An attempt has started or stopped.
    // A rank did not finish its script after training, and all pods of that attempt have exited.
    bool isRetryAfterTraining = false;
    std::vector<std::string> podEvents;  // The events that pods have reported since the last call.
  };

  void recordReport(const PodReport& report);
  // Advances the gang. `livePods` are the pods that have not exited. No attempt starts unless
  // `canStart` is true and the controller allows a restart. `generation` and `isModelPublished` are
  // the membership of the elastic training loop (lockstep.torch.train), and whether its final model
  // is saved.
  Transition advance(const JobSpec& spec, std::set<int> livePods, bool canStart,
                     const Generation& generation, bool isModelPublished, TimePoint now);
  // Applies the controller's backoff decision. A failure that populateObservation has not yet
  // reported to the controller still blocks the restart.
  void setRestartAllowed(bool isAllowed) { canRestart_ = isAllowed && scriptFailure_.empty(); }

  // Removes unresponsive pods from the gang, and marks them in `pods` for the controller to kill.
  void markUnresponsivePods(std::vector<PodObservation>& pods);
  // Sets the command's state in `observation`. Each script failure is reported once.
  void populateObservation(Observation& observation);

  const Gang& gang() const { return gang_; }

 private:
  Gang gang_;
  std::set<int> unresponsivePods_;
  bool canRestart_ = false;
  bool isStalled_ = false;
  std::string scriptFailure_;
  std::vector<std::string> podEvents_;
};

}  // namespace lockstep
