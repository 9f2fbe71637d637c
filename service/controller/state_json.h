#pragma once

#include "controller/controller.h"
#include "protocol/json.h"

namespace lockstep {

// ControllerState is stored in the job database for local jobs, and in a TrainingJob's
// status.record on Kubernetes. Any change other than a new optional key needs a new version of both
// formats. "podShape" and "peerProtocol" are optional because a format 1 record may lack them.
// clang-format off
LOCKSTEP_JSON_FIELDS(ControllerState,
    requiredKey("nextPod", self.nextPodNumber),
    optionalKey("podShape", self.podLaunchConfig),
    optionalKey("peerProtocol", self.peerProtocol),
    requiredKey("stoppingPods", self.stoppingPods),
    requiredKey("restarts", self.restarts),
    requiredKey("highestStep", self.highestStep),
    requiredKey("stepsPerEpoch", self.stepsPerEpoch),
    requiredKey("failures", self.failureCount),
    requiredKey("firstCause", self.firstFailureMessage),
    requiredKey("countedBelowPod", self.firstUncountedPod),
    requiredKey("failuresBeforeJoining", self.startupFailureCount),
    requiredKey("noStartBefore", self.backoffUntil),
    optionalKey("activeSince", self.activeSince),
    optionalKey("finishedAt", self.finishedAt),
    requiredKey("outcome", self.outcome),
    requiredKey("failureReason", self.failureReason),
    requiredKey("failureMessage", self.failureMessage))
// clang-format on

}  // namespace lockstep
