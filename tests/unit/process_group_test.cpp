#include "lockstep/process_group.h"

#include <future>

#include <gtest/gtest.h>

#include "base/clock.h"
#include "base/machine.h"

namespace lockstep {
namespace {

TEST(ProcessGroupStatistics, CoverOnlyTheirOwnGroup) {
  const int firstPort = findFreePort("127.0.0.1");
  int secondPort = firstPort;
  while (secondPort == firstPort) secondPort = findFreePort("127.0.0.1");
  const auto runRank = [&](int rank) {
    const ProcessGroup first({.rank = rank, .size = 2, .port = firstPort});
    ProcessGroup second({.rank = rank, .size = 2, .port = secondPort});
    std::vector<float> values(1000);
    second.allReduce(values);
    EXPECT_EQ(first.statistics().operations, 0);
    EXPECT_EQ(first.statistics().bytesSent, 0);
    EXPECT_EQ(second.statistics().operations, 1);
  };
  std::future<void> peer = std::async(std::launch::async, runRank, 1);
  runRank(0);
  peer.get();
}

TEST(ProcessGroupSecret, MustNotBeTheDefaultBeyondLoopback) {
  for (const char* secret : {"lockstep", ""}) {
    const ProcessGroup::Options options{.size = 2,
                                        .address = "0.0.0.0",
                                        .port = findFreePort("127.0.0.1"),
                                        .secret = secret,
                                        .timeout = 100ms};
    EXPECT_THROW(ProcessGroup{options}, std::invalid_argument);
  }
}

}  // namespace
}  // namespace lockstep
