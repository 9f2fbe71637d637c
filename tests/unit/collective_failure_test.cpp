#include <thread>

#include "support/error_message.h"
#include "support/values.h"
#include "support/workers.h"

namespace lockstep {
namespace {

// A timeout that is expected to expire. No operation that must succeed uses it.
constexpr Duration kShortTimeout = 100ms;
// This many floats exceed every socket and pipe buffer, so a send blocks until the peer receives.
constexpr size_t kLargeCount = 12'000'000;

// Calls `action` on another thread, after a delay that lets the caller block in an operation.
std::jthread runAfterDelay(std::function<void()> action) {
  return std::jthread([action = std::move(action)] {
    std::this_thread::sleep_for(30ms);
    action();
  });
}

void allReduce(Communicator& comm, size_t count) {
  const Mapping data = Mapping::anonymous(count * sizeof(float));
  comm.allReduce(data.as<float>());
}

void allReduceForever(Communicator& comm) {
  while (true) allReduce(comm, 300'000);
}

using CollectiveFailure = GroupTest;

TEST_P(CollectiveFailure, AKilledPeerEndsEveryKindOfOperation) {
  using Action = std::function<void(Communicator&, TypedSpan)>;
  const std::vector<Action> actions{
      [](Communicator& comm, TypedSpan data) { comm.allReduce(data[{0, 1}]); },
      [](Communicator& comm, TypedSpan data) { comm.allReduce(data); },
      [](Communicator& comm, TypedSpan data) { comm.broadcast(data, comm.size() - 1); },
      [](Communicator& comm, TypedSpan data) { comm.allGather(data); },
      [](Communicator& comm, TypedSpan data) { comm.reduceScatter(data); },
      [](Communicator& comm, TypedSpan /*data*/) { comm.barrier(); },
      [](Communicator& comm, TypedSpan data) { comm.send(data, comm.size() - 1); },
      [](Communicator& comm, TypedSpan data) { comm.receive(data, comm.size() - 1); },
      [](Communicator& comm, TypedSpan /*data*/) { comm.split(0); },
      [](Communicator& comm, TypedSpan data) {
        comm.runAsync([data](Communicator& self) { self.allReduce(data); }).get();
      }};
  for (size_t i = 0; i < actions.size(); ++i) {
    SCOPED_TRACE(i);
    runOnEachWorker([&](const TestWorker& worker) {
      const Mapping data = Mapping::anonymous(kLargeCount * sizeof(float));
      Communicator comm = worker.connect();
      worker.waitForAll("connected");
      if (worker.isLast()) worker.die();
      EXPECT_THROW(actions[i](comm, data.as<float>()), PeerLost);
      EXPECT_THROW(comm.barrier(), PeerLost);
    });
  }
}

TEST_P(CollectiveFailure, SurvivorsOfAKillInMidTransferReportNoRankAndFormANewGroup) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    worker.waitForAll("connected");
    const std::jthread killer = runAfterDelay([&] {
      if (worker.isLast()) worker.die();
    });
    try {
      allReduceForever(comm);
    } catch (const PeerLost& loss) {
      EXPECT_EQ(loss.unresponsiveRank(), PeerLost::kNoRank);
    }
    Communicator next(worker.store, worker.rank, worker.size - 1, worker.device, worker.options,
                      "next/");
    int32_t rankCount = 1;
    next.allReduce(std::span(&rankCount, 1));
    EXPECT_EQ(rankCount, worker.size - 1);
  });
}

TEST_P(CollectiveFailure, AFrozenPeerIsReportedAtTheStallTimeout) {
  for (const size_t count : {size_t{1}, kLargeCount}) {
    runOnEachWorker([count](TestWorker& worker) {
      // With NCCL, the first rank to time out aborts all others.
      const bool timesOut = !isOnNccl() || worker.rank == 0;
      if (timesOut) worker.options.stallTimeout = kShortTimeout;
      const Mapping data = Mapping::anonymous(count * sizeof(float));
      Communicator comm = worker.connect();
      worker.waitForAll("connected");
      if (worker.isLast()) worker.freeze();
      try {
        if (count == 1) {
          comm.receive(data.as<float>(), worker.size - 1);
        } else {
          comm.send(data.as<float>(), worker.size - 1);
        }
        ADD_FAILURE() << "expected PeerLost, but the send or receive succeeded";
      } catch (const PeerLost& loss) {
        EXPECT_EQ(loss.unresponsiveRank(), timesOut ? worker.size - 1 : PeerLost::kNoRank);
      }
    });
  }
}

TEST_P(CollectiveFailure, APeerFrozenInMidTransferEndsTheCollectiveForAll) {
  runOnEachWorker([](TestWorker& worker) {
    if (!worker.isLast()) worker.options.stallTimeout = kShortTimeout;
    Communicator comm = worker.connect();
    worker.waitForAll("connected");
    const std::jthread freezer = runAfterDelay([&] {
      if (worker.isLast()) worker.freeze();
    });
    EXPECT_THROW(allReduceForever(comm), PeerLost);
  });
}

TEST_P(CollectiveFailure, AnotherThreadAbortsTheWaitForAFrozenPeer) {
  for (const size_t count : {size_t{1}, kLargeCount}) {
    runOnEachWorker([count](const TestWorker& worker) {
      Communicator comm = worker.connect();
      worker.waitForAll("connected");
      if (worker.isLast()) worker.freeze();
      const std::jthread aborter = runAfterDelay([&] { comm.abort(); });
      EXPECT_THROW(allReduce(comm, count), PeerLost);
    });
  }
}

TEST_P(CollectiveFailure, AStopOnOneRankAbortsAllOthers) {
  runOnEachWorker([](TestWorker& worker) {
    std::stop_source stop;
    worker.options.stop = stop.get_token();
    Communicator comm = worker.connect();
    worker.waitForAll("connected");
    const std::jthread stopper = runAfterDelay([&] {
      if (worker.isLast()) stop.request_stop();
    });
    EXPECT_THROW(allReduceForever(comm), PeerLost);
    // No rank exits before all have failed, since an exit would fail the others too.
    worker.waitForAll("noticed");
  });
}

TEST_P(CollectiveFailure, UnwindingDoesNotWaitForStartedWork) {
  runOnEachWorker([](const TestWorker& worker) {
    std::future<void> done;
    const auto failWithWorkInFlight = [&] {
      Communicator comm = worker.connect();
      worker.waitForAll("connected");
      if (worker.isLast()) worker.freeze();
      done = comm.runAsync([](Communicator& self) { self.barrier(); });
      throw InputError("the disk is full");
    };
    EXPECT_THROW(failWithWorkInFlight(), InputError);
    EXPECT_THROW(done.get(), PeerLost);
  });
}

TEST_P(CollectiveFailure, AMessageOfTheWrongSizeIsRejected) {
  if (isOnNccl()) GTEST_SKIP() << "NCCL leaves the outcome undefined";
  for (const size_t sent : {9, 11}) {
    runOnEachWorker([sent](const TestWorker& worker) {
      Communicator comm = worker.connect();
      worker.waitForAll("connected");
      std::vector<float> data(worker.rank == 0 ? 10 : sent);
      if (worker.rank == 0) {
        EXPECT_THAT(getErrorMessage([&] { comm.receive(std::span(data), 1); }),
                    HasSubstr("rank 1 sent"));
      } else if (worker.rank == 1) {
        comm.send(std::span(data), 0);
      }
      worker.waitForAll("done");
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, CollectiveFailure, GroupTest::combineConfigs({2, 3, 5}),
                         GroupTest::getConfigName);

// Whether a worker connects or listens depends on its rank, so each rank gets each fault in turn.
class Connecting : public GroupTest {
 protected:
  enum class ConnectFault : uint8_t {
    NeverConnects,
    FreezesAfterStoringAddress,
    DiesAfterStoringAddress
  };

  static void forEachConnectFault(const std::function<void(TestWorker&)>& runHealthyRank) {
    for (const ConnectFault fault :
         {ConnectFault::NeverConnects, ConnectFault::FreezesAfterStoringAddress,
          ConnectFault::DiesAfterStoringAddress}) {
      for (int absentRank = 0; absentRank < std::get<int>(GetParam()); ++absentRank) {
        SCOPED_TRACE(fmt::format("fault {} on rank {}", static_cast<int>(fault), absentRank));
        runOnEachWorker([&](TestWorker& worker) {
          if (worker.rank != absentRank) return runHealthyRank(worker);
          if (fault == ConnectFault::NeverConnects) return;
          worker.store.afterNextSet = [&] {
            if (fault == ConnectFault::FreezesAfterStoringAddress) worker.freeze();
            worker.die();
          };
          worker.connect();
        });
      }
    }
  }
};

TEST_P(Connecting, EndsAtTheTimeout) {
  forEachConnectFault([](TestWorker& worker) {
    worker.options.connectTimeout = kShortTimeout;
    EXPECT_THROW(worker.connect(), PeerLost);
  });
}

TEST_P(Connecting, EndsOnAStopFromAnotherThread) {
  forEachConnectFault([](TestWorker& worker) {
    std::stop_source stop;
    worker.options.stop = stop.get_token();
    const std::jthread stopper = runAfterDelay([&] { stop.request_stop(); });
    EXPECT_THROW(worker.connect(), PeerLost);
  });
}

TEST_P(Connecting, EndsIfAStopWasAlreadyRequested) {
  forEachConnectFault([](TestWorker& worker) {
    const std::stop_source stop;
    stop.request_stop();
    worker.options.stop = stop.get_token();
    EXPECT_THROW(worker.connect(), PeerLost);
  });
}

TEST_P(Connecting, IgnoresTheStallTimeout) {
  runOnEachWorker([](TestWorker& worker) {
    worker.options.stallTimeout = 1ms;
    if (worker.rank == 0) worker.store.afterNextSet = [] { std::this_thread::sleep_for(30ms); };
    const Communicator comm = worker.connect();
    EXPECT_EQ(comm.size(), worker.size);
    worker.waitForAll("connected");
  });
}

INSTANTIATE_TEST_SUITE_P(, Connecting, GroupTest::combineConfigs({2, 3}), GroupTest::getConfigName);

}  // namespace
}  // namespace lockstep
