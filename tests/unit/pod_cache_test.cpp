#include "kube/pod_cache.h"

#include <gmock/gmock.h>

#include "kube/pod_manifest.h"

namespace lockstep::kube {
namespace {

// Returns the state of a failed pod whose `statusesKey` has one container with `exitCode`.
PodState parseFailedPod(const char* statusesKey, int exitCode) {
  Json pod = Json::parse(R"({"metadata": {"labels": {}}, "status": {"phase": "Failed"}})");
  pod["spec"]["containers"][0] = {{"name", "worker"}, {"command", Json::array({kPodProgram})}};
  pod["status"][statusesKey][0]["name"] = "worker";
  pod["status"][statusesKey][0]["state"]["terminated"]["exitCode"] = exitCode;
  return parsePod(pod).state;
}

TEST(PodExit, IsASignalOnlyWithinTheRangeOfSignals) {
  const auto describeExit = [](int exitCode) {
    return parseFailedPod("containerStatuses", exitCode).exit->describe();
  };
  EXPECT_EQ(describeExit(137), "was killed by signal 9 (Killed)");
  EXPECT_THAT(describeExit(168), testing::StartsWith("was killed by signal 40"));
  // The kubelet reports 255 after a node has rebooted.
  EXPECT_EQ(describeExit(255), "exited with status 255");
}

TEST(PodExit, OfAnInitContainerIsDescribedForEveryExitCode) {
  for (int exitCode = 1; exitCode < 256; ++exitCode) {
    EXPECT_THAT(parseFailedPod("initContainerStatuses", exitCode).cause,
                testing::StartsWith("failed in its init container"));
  }
}

}  // namespace
}  // namespace lockstep::kube
