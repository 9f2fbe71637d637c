#include "local/worker_quota.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

namespace lockstep {
namespace {

TEST(WorkerQuota, SmallJobDoesNotOvertakeAQueuedJob) {
  WorkerQuota quota(4);
  const int first = quota.addJob(0, 3);
  const int second = quota.addJob(0, 4);
  const int third = quota.addJob(0, 1);
  EXPECT_EQ(quota.requestWorkers(third, 0, 1), 0);
  EXPECT_EQ(quota.requestWorkers(first, 0, 3), 3);
  EXPECT_EQ(quota.requestWorkers(second, 0, 4), 0);
  EXPECT_EQ(quota.requestWorkers(first, 2, 3), 3) << "replacing a pod does not requeue the job";
  EXPECT_EQ(quota.requestWorkers(first, 1, 0), 0);
  EXPECT_EQ(quota.requestWorkers(second, 0, 4), 0) << "a pod that is stopping still counts";
  quota.removeJob(first);
  EXPECT_EQ(quota.requestWorkers(second, 0, 4), 4);
}

RC_GTEST_PROP(WorkerQuota, NeverExceedsItsCapacity, ()) {
  const int capacity = *rc::gen::inRange(1, 10);
  WorkerQuota quota(capacity);
  std::array<int, 4> running{};
  for (size_t job = 0; job < running.size(); ++job) quota.addJob(0, 0);
  for (int round = 0; round < 50; ++round) {
    const int job = *rc::gen::inRange(0, 4);
    const int desired = *rc::gen::inRange(0, capacity + 1);
    running[job] = quota.requestWorkers(job, running[job], desired);
    RC_ASSERT(running[job] <= desired);
    RC_ASSERT(running[0] + running[1] + running[2] + running[3] <= capacity);
  }
}

}  // namespace
}  // namespace lockstep
