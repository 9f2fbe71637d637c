#include "controller/controller.h"

#include <gmock/gmock.h>

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// This fixture simulates a platform whose pods start immediately and exit only on exitPod().
class Controller : public testing::Test {
 protected:
  Controller() { reconcileOnce(); }

  PodActions reconcileOnce() {
    PodActions actions = reconcile(spec, observation, state);
    populatePhase(spec, observation, state, status);
    std::erase_if(observation.pods, [](const PodObservation& pod) { return pod.hasExited; });
    for (const int number : actions.start) {
      observation.pods.push_back({.number = number, .hasJoined = true});
    }
    return actions;
  }

  void exitPod(size_t index, const std::string& crashMessage = "") {
    observation.pods.at(index).hasExited = true;
    observation.pods.at(index).crashMessage = crashMessage;
  }

  JobSpec spec{.replicas = 3, .minReplicas = 1, .backoffLimit = 2};
  Observation observation{.unixTime = 1000};
  ControllerState state;
  JobStatus status;
};

TEST_F(Controller, RestartsImmediatelyAndThenBacksOff) {
  exitPod(0, "first");
  EXPECT_THAT(reconcileOnce().start, ElementsAre(3));
  exitPod(2, "second");
  EXPECT_THAT(reconcileOnce().start, IsEmpty());
  observation.unixTime += 1;
  EXPECT_THAT(reconcileOnce().start, ElementsAre(4));
}

TEST_F(Controller, StartsNothingAndCountsNoFailureDuringAShutdown) {
  spec.backoffLimit = 0;
  observation.isShuttingDown = true;
  exitPod(0, "was killed by signal 1");
  const PodActions actions = reconcileOnce();
  EXPECT_THAT(actions.start, IsEmpty());
  EXPECT_FALSE(actions.canRestartScript);
  observation.isShuttingDown = false;
  EXPECT_THAT(reconcileOnce().start, ElementsAre(3));
}

TEST_F(Controller, DoesNotKillANewPodWhileItsUploadMakesProgress) {
  observation.pods[0].hasJoined = false;
  observation.pods[0].isStallTimeoutExceeded = true;
  observation.isDownloadingUpload = true;
  EXPECT_THAT(reconcileOnce().kill, IsEmpty());
  observation.isDownloadingUpload = false;
  EXPECT_THAT(reconcileOnce().kill, ElementsAre(0));
}

TEST_F(Controller, FailsWithTheFirstErrorAfterBackoffLimitOnceAllPodsExit) {
  for (const char* cause : {"first", "second"}) {
    exitPod(2, cause);
    reconcileOnce();
    observation.unixTime += 60;
    reconcileOnce();
  }
  exitPod(2, "third");
  EXPECT_THAT(reconcileOnce().stop, ElementsAre(0, 1));
  EXPECT_NE(status.phase, Phase::Failed);
  exitPod(0);
  exitPod(1);
  reconcileOnce();
  EXPECT_EQ(status.phase, Phase::Failed);
  EXPECT_THAT(status.conditions.front().message, testing::StartsWith("first;"));
}

TEST_F(Controller, NeverMixesPodsWithDifferentPeerProtocols) {
  state.peerProtocol = kPeerProtocol - 1;
  EXPECT_THAT(reconcileOnce().stop, IsEmpty());
  exitPod(0, "crash");
  const PodActions actions = reconcileOnce();
  EXPECT_THAT(actions.stop, ElementsAre(1, 2));
  EXPECT_THAT(actions.start, IsEmpty());
  exitPod(0);
  exitPod(1);
  reconcileOnce();
  EXPECT_THAT(reconcileOnce().start, ElementsAre(3, 4, 5));
  EXPECT_EQ(status.restarts, 1);
}

TEST_F(Controller, NewHighestStepResetsTheFailureCount) {
  for (int crashCount = 0; crashCount < 10; ++crashCount) {
    ++observation.step;
    exitPod(0, "crash");
    EXPECT_EQ(reconcileOnce().start.size(), 1U);
  }
  EXPECT_EQ(status.restarts, 10);
}

TEST_F(Controller, CountsSimultaneousCrashesAsOneFailure) {
  for (int pod = 0; pod < 3; ++pod) {
    exitPod(0, "the machine went down");
    EXPECT_EQ(reconcileOnce().start.size(), 1U);
  }
  EXPECT_EQ(state.failureCount, 1);
}

TEST_F(Controller, BacksOffStartupFailuresWhileOtherPodsTrain) {
  for (const bool startsImmediately : {true, false}) {
    ++observation.step;
    observation.pods.back().hasJoined = false;
    exitPod(2, "cannot start");
    EXPECT_EQ(!reconcileOnce().start.empty(), startsImmediately);
  }
}

TEST_F(Controller, ReplacesADrainedPodWithoutCountingARestart) {
  spec.backoffLimit = 0;
  exitPod(1);
  EXPECT_THAT(reconcileOnce().start, ElementsAre(3));
  EXPECT_EQ(status.restarts, 0);
}

TEST_F(Controller, DoesNotRetryAFatalError) {
  observation.fatalError = "NaN";
  exitPod(0);
  const PodActions actions = reconcileOnce();
  EXPECT_THAT(actions.start, IsEmpty());
  EXPECT_THAT(actions.stop, ElementsAre(1, 2));
}

TEST_F(Controller, ScalesDownUnresponsivePodsFirstAndKillsThemOnlyWhenSafe) {
  spec.replicas = 2;
  observation.pods[0].isUnresponsive = true;
  EXPECT_THAT(reconcileOnce().stop, ElementsAre(0));
  EXPECT_THAT(reconcileOnce().kill, IsEmpty());
  observation.pods[0].isSafeToKill = true;
  EXPECT_THAT(reconcileOnce().kill, ElementsAre(0));
}

TEST_F(Controller, ReplacesADisruptedPodWithoutCountingAFailure) {
  observation.pods[0].isDisrupted = true;
  const PodActions actions = reconcileOnce();
  EXPECT_THAT(actions.start, ElementsAre(3));
  EXPECT_THAT(actions.kill, IsEmpty());
  exitPod(0, "killed after its grace period");
  reconcileOnce();
  EXPECT_EQ(state.failureCount, 0);
}

TEST_F(Controller, WaitsForAPendingPodAndReportsTheReason) {
  observation.pods[0].pendingReason = {PendingReason::kStarting, "it is starting"};
  observation.pods[1].pendingReason = {"Unschedulable", "insufficient cpu"};
  observation.pods[1].isStallTimeoutExceeded = true;
  EXPECT_THAT(reconcileOnce().kill, IsEmpty());
  EXPECT_EQ(status.conditions.front().message, "pod 1: insufficient cpu");
  observation.isTraining = true;
  reconcileOnce();
  EXPECT_EQ(status.conditions.back().type, "Limited");
}

}  // namespace
}  // namespace lockstep
