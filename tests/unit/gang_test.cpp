#include "rendezvous/gang.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

// Gang starts and stops all pods of a job that sets spec.command together. In this fixture, pods 0
// and 1 have returned from lockstep.torch.train, and run the rest of their script.
class GangAfterTraining : public testing::Test {
 protected:
  void SetUp() override {
    for (const int pod : {0, 1}) recordReport({.pod = pod});
    for (const int pod : {0, 1}) recordReport(makeTrainedReport(pod, /*hasSucceeded=*/false));
  }

  static PodReport makeTrainedReport(int pod, bool hasSucceeded) {
    return {.pod = pod,
            .attempt = 1,
            .rank = pod,
            .pods = 2,
            .isRunning = !hasSucceeded,
            .hasSucceeded = hasSucceeded,
            .usesElasticLoop = true,
            .hasFinishedTraining = true};
  }
  void recordReport(const PodReport& report) {
    gang.recordReport(report);
    gang.advance(config, {});
  }
  void setPods(std::set<int> pods) {
    config.responsivePods = std::move(pods);
    gang.advance(config, {});
  }

  Gang gang;
  Gang::Config config{.responsivePods = {0, 1},
                      .desiredPodCount = 2,
                      .minPodCount = 2,
                      .canStart = true,
                      .memberPods = {0, 1}};
};

TEST_F(GangAfterTraining, RetriesOnNewPodsIfARankIsLost) {
  recordReport(makeTrainedReport(1, /*hasSucceeded=*/true));
  setPods({1, 2});
  recordReport({.pod = 2});
  EXPECT_FALSE(gang.hasSucceeded());
  EXPECT_EQ(gang.getCommand(1).kind, PodCommand::Kind::Stop);
  EXPECT_EQ(gang.getCommand(2).kind, PodCommand::Kind::Continue);
  EXPECT_FALSE(gang.takeRetryAfterTraining());

  setPods({2, 3});
  EXPECT_TRUE(gang.takeRetryAfterTraining());
  recordReport({.pod = 3});
  EXPECT_EQ(gang.getCommand(2).kind, PodCommand::Kind::Start);
  EXPECT_EQ(gang.attempt(), 2);
}

TEST_F(GangAfterTraining, SucceedsIfALostRankHadFinishedAndItsReplacementIsPending) {
  recordReport(makeTrainedReport(1, /*hasSucceeded=*/true));
  setPods({0, 2});
  EXPECT_FALSE(gang.hasSucceeded());
  recordReport(makeTrainedReport(0, /*hasSucceeded=*/true));
  EXPECT_TRUE(gang.hasSucceeded());
}

TEST_F(GangAfterTraining, RestartedCoordinatorNoticesAMissingRank) {
  gang = {};
  setPods({1});
  recordReport(makeTrainedReport(1, /*hasSucceeded=*/true));
  EXPECT_FALSE(gang.hasSucceeded());
  EXPECT_EQ(gang.getCommand(1).kind, PodCommand::Kind::Stop);
}

}  // namespace
}  // namespace lockstep
