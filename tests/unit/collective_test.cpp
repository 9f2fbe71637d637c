#include <cmath>
#include <limits>
#include <thread>

#include "base/error.h"
#include "support/values.h"
#include "support/workers.h"

namespace lockstep {
namespace {

// The element counts include zero, fewer than the ranks, odd ones, and both sides of each size at
// which a backend changes its algorithm or starts another chunk.
constexpr size_t kMaxCount = 400'003;
constexpr std::array<size_t, 12> kElementCounts{0,    1,    2,     7,     1024,  1025,
                                                8192, 8193, 32768, 32769, 65537, kMaxCount};
constexpr std::array kReductions{Reduction::Sum, Reduction::Average, Reduction::Max,
                                 Reduction::Min};

// Returns the result of `reduction` over makeSmallIntegers(rank) of all ranks.
template <typename T>
std::vector<T> computeExpected(Reduction reduction, int size, size_t count) {
  return tabulate(count, [=](size_t i) {
    int result = makeSmallInteger(0, i);
    for (int rank = 1; rank < size; ++rank) {
      const int value = makeSmallInteger(rank, i);
      if (reduction == Reduction::Max) {
        result = std::max(result, value);
      } else {
        result = reduction == Reduction::Min ? std::min(result, value) : result + value;
      }
    }
    const int divisor = reduction == Reduction::Average ? size : 1;
    return static_cast<T>(static_cast<T>(result) / static_cast<T>(divisor));
  });
}

template <typename T>
void expectAllReduce(Communicator& comm, std::span<T> data, Reduction reduction) {
  std::ranges::copy(makeSmallIntegers<T>(comm.rank(), data.size()), data.begin());
  comm.allReduce(data, reduction);
  EXPECT_TRUE(haveSameBits(data, computeExpected<T>(reduction, comm.size(), data.size())))
      << "reduction " << static_cast<int>(reduction);
}

template <typename T = float>
void expectAllReduce(Communicator& comm, size_t count, Reduction reduction = Reduction::Sum) {
  std::vector<T> data(count);
  expectAllReduce(comm, std::span(data), reduction);
}

void expectSameAsOnRankZero(Communicator& comm, std::span<const float> local) {
  std::vector<float> first(local.begin(), local.end());
  comm.broadcast(std::span(first), 0);
  EXPECT_TRUE(haveSameBits(local, first));
}

std::vector<float> materializeSum(const std::vector<GradientSegment>& parts) {
  std::vector<float> sum;
  for (const GradientSegment& part : parts) {
    EXPECT_EQ(part.offset, sum.size());
    const auto* first = reinterpret_cast<const float*>(part.first.data);
    const auto* second = reinterpret_cast<const float*>(part.second);
    for (size_t i = 0; i < part.first.count; ++i) {
      sum.push_back(first[i] + (second == nullptr ? 0 : second[i]));
    }
  }
  return sum;
}

using Collective = GroupTest;

TEST_P(Collective, AllReducesEverySize) {
  runOnEachRank([](Communicator& comm) {
    for (const size_t count : kElementCounts) {
      for (const Reduction reduction : kReductions) expectAllReduce(comm, count, reduction);
    }
  });
}

TEST_P(Collective, AllReducesEveryElementType) {
  runOnEachRank([](Communicator& comm) {
    for (size_t type = 0; type < std::tuple_size_v<DTypeList>; ++type) {
      SCOPED_TRACE(type);
      visitDType(static_cast<DType>(type), [&]<typename T>(T) {
        for (const Reduction reduction : kReductions) {
          for (const size_t bytes : {520, 140'008}) {
            expectAllReduce<T>(comm, bytes / sizeof(T), reduction);
          }
        }
      });
    }
  });
}

TEST_P(Collective, SumsLargeIntegersExactly) {
  runOnEachRank([](Communicator& comm) {
    constexpr int64_t kNotRepresentableAsDouble = -(int64_t{1} << 60) - 1;
    std::vector<int64_t> data(100, kNotRepresentableAsDouble);
    comm.allReduce(std::span(data));
    EXPECT_EQ(data, std::vector(100, kNotRepresentableAsDouble * comm.size()));
  });
}

TEST_P(Collective, NoReductionLosesNaN) {
  runOnEachRank([](Communicator& comm) {
    for (const Reduction reduction : kReductions) {
      std::vector<float> data(101, 1);
      for (size_t i = comm.rank(); i < data.size(); i += comm.size()) {
        data[i] = std::numeric_limits<float>::quiet_NaN();
      }
      comm.allReduce(std::span(data), reduction);
      EXPECT_TRUE(std::ranges::all_of(data, [](float value) { return std::isnan(value); }));
    }
  });
}

TEST_P(Collective, IsBitIdenticalAcrossRanksAndRuns) {
  runOnEachRank([](Communicator& comm) {
    for (const size_t count : kElementCounts) {
      std::vector<float> first = makeRandomFloats(comm.rank(), count);
      std::vector<float> second = first;
      comm.allReduce(std::span(first), Reduction::Average);
      comm.allReduce(std::span(second), Reduction::Average);
      EXPECT_TRUE(haveSameBits(first, second));
      expectSameAsOnRankZero(comm, first);
    }
  });
}

TEST_P(Collective, BroadcastsFromEveryRoot) {
  runOnEachRank([](Communicator& comm) {
    for (int root = 0; root < comm.size(); ++root) {
      for (const size_t count : kElementCounts) {
        auto data = makeSmallIntegers<float>(comm.rank(), count);
        comm.broadcast(std::span(data), root);
        EXPECT_TRUE(haveSameBits(data, makeSmallIntegers<float>(root, count))) << "root " << root;
      }
    }
  });
}

TEST_P(Collective, AllGatherCopiesEachShardFromItsOwner) {
  runOnEachRank([](Communicator& comm) {
    for (const size_t count : kElementCounts) {
      auto data = makeSmallIntegers<int32_t>(comm.rank(), count);
      comm.allGather(std::span(data));
      std::vector<int32_t> expected;
      for (int owner = 0; owner < comm.size(); ++owner) {
        const IndexRange range = getEvenRange(count, owner, comm.size());
        for (size_t i = range.begin; i < range.end; ++i)
          expected.push_back(makeSmallInteger(owner, i));
      }
      EXPECT_TRUE(haveSameBits(data, expected));
    }
  });
}

TEST_P(Collective, ReduceScatterLeavesEachOwnerItsShard) {
  runOnEachRank([](Communicator& comm) {
    for (const size_t count : kElementCounts) {
      const IndexRange shard = getEvenRange(count, comm.rank(), comm.size());
      for (const Reduction reduction : kReductions) {
        auto data = makeSmallIntegers<float>(comm.rank(), count);
        const auto expected = computeExpected<float>(reduction, comm.size(), count);
        comm.reduceScatter(std::span(data), reduction);
        EXPECT_TRUE(haveSameBits(std::span(data).subspan(shard.begin, shard.size()),
                                 std::span(expected).subspan(shard.begin, shard.size())));
      }
    }
  });
}

TEST_P(Collective, NoRankLeavesABarrierBeforeAllHaveEntered) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    for (int lateRank = 0; lateRank < worker.size; ++lateRank) {
      const std::string key = fmt::format("arrived/{}", lateRank);
      if (worker.rank == lateRank) {
        std::this_thread::sleep_for(10ms);
        worker.store.set(key, "");
      }
      comm.barrier();
      EXPECT_TRUE(worker.store.has(key));
    }
  });
}

TEST_P(Collective, AsyncOperationsRunInOrderAndBeforeLaterBlockingOnes) {
  runOnEachRank([](Communicator& comm) {
    std::vector<size_t> order;
    std::vector<std::future<void>> started;
    started.reserve(kElementCounts.size());
    for (const size_t count : kElementCounts) {
      started.push_back(comm.runAsync([&order, count](Communicator& self) {
        expectAllReduce(self, count);
        order.push_back(count);
      }));
    }
    expectAllReduce(comm, 5);
    EXPECT_TRUE(haveSameBits(order, kElementCounts));
    for (std::future<void>& done : started) done.get();
  });
}

TEST_P(Collective, StartDoesNotWaitForPeers) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    if (worker.rank > 0) worker.waitForEvent("started", worker.rank - 1);
    auto done = comm.runAsync([](Communicator& self) { expectAllReduce(self, 100); });
    worker.signalEvent("started");
    done.get();
  });
}

TEST_P(Collective, ReducesOnlyTheGivenRangeOfRegisteredMemory) {
  runOnEachWorker([](const TestWorker& worker) {
    constexpr size_t kGuardElementCount = 3;
    const SharedMemory memory((kMaxCount + 2 * kGuardElementCount) * sizeof(float));
    const std::span<float> all = memory.mapping().as<float>();
    const auto sentinel = static_cast<float>(-1 - worker.rank);
    Communicator comm = worker.connect();
    comm.registerMemory(memory);
    for (const size_t count : kElementCounts) {
      std::ranges::fill(all, sentinel);
      for (const Reduction reduction : kReductions) {
        expectAllReduce(comm, all.subspan(kGuardElementCount, count), reduction);
      }
      EXPECT_EQ(std::ranges::count(all, sentinel), all.size() - count);
    }
    expectAllReduce(comm, kMaxCount);
  });
}

// On the shared-memory backend, ranks that sleep while waiting for a straggler are woken through
// Unix sockets. The wake-up messages must not fill those sockets, because registerMemory() sends
// file descriptors over them.
TEST_P(Collective, RegistersMemoryAfterALongRunWithAStraggler) {
  runOnEachWorker([](const TestWorker& worker) {
    const SharedMemory memory(100'000);
    Communicator comm = worker.connect();
    for (int round = 0; round < 700; ++round) {
      if (worker.rank == 0) std::this_thread::sleep_for(1ms);
      if (worker.rank == 1) std::this_thread::sleep_for(500us);
      comm.barrier();
    }
    comm.registerMemory(memory);
    expectAllReduce(comm, memory.mapping().as<float>(), Reduction::Sum);
  });
}

TEST_P(Collective, AllReducesRegisteredAndPrivateMemoryIntoViews) {
  runOnEachWorker([](const TestWorker& worker) {
    const SharedMemory memory(kMaxCount * sizeof(float));
    std::vector<float> privateMemory(kMaxCount);
    Communicator comm = worker.connect();
    comm.registerMemory(memory);
    for (const std::span<float> buffer : {memory.mapping().as<float>(), std::span(privateMemory)}) {
      for (const size_t count : kElementCounts) {
        comm.waitForPeerRelease();
        std::ranges::copy(makeSmallIntegers<float>(worker.rank, count), buffer.begin());
        std::vector<GradientSegment> parts;
        comm.allReduceZeroCopy(buffer.first(count), parts);
        EXPECT_TRUE(haveSameBits(materializeSum(parts),
                                 computeExpected<float>(Reduction::Sum, worker.size, count)));
        comm.releaseViews();
      }
    }
  });
}

TEST_P(Collective, ZeroCopyViewsOutliveThePeers) {
  if (std::get<TestSetup>(GetParam()) >= TestSetup::Threads)
    GTEST_SKIP() << "with threads and MPI, killing one worker terminates all workers";
  runOnEachWorker([](const TestWorker& worker) {
    constexpr size_t kCount = 5000;
    const SharedMemory memory(kCount * sizeof(float));
    std::ranges::copy(makeSmallIntegers<float>(worker.rank, kCount),
                      memory.mapping().as<float>().begin());
    Communicator comm = worker.connect();
    comm.registerMemory(memory);
    std::vector<GradientSegment> parts;
    comm.allReduceZeroCopy(memory.mapping().as<float>(), parts);
    worker.waitForAll("reduced");
    if (worker.rank > 0) worker.die();
    if (worker.size > 1) {
      EXPECT_THROW(comm.barrier(), PeerLost);
    }
    EXPECT_TRUE(haveSameBits(materializeSum(parts),
                             computeExpected<float>(Reduction::Sum, worker.size, kCount)));
  });
}

TEST_P(Collective, SplitsByColorRepeatedly) {
  runOnEachRank([](Communicator& comm) {
    const int parity = comm.rank() % 2;
    for (int round = 0; round < 2; ++round) {
      const std::unique_ptr<Communicator> half = comm.split(parity);
      std::vector<int32_t> ranks(half->size(), comm.rank());
      half->allGather(std::span(ranks));
      std::vector<int32_t> expected;
      for (int rank = parity; rank < comm.size(); rank += 2) expected.push_back(rank);
      EXPECT_EQ(ranks, expected);
      EXPECT_EQ(half->rank(), comm.rank() / 2);
      expectAllReduce(*half->split(0), 100);
      expectAllReduce(comm, 100);
    }
  });
}

TEST_P(Collective, CountsOperationsAndBytes) {
  runOnEachWorker([](TestWorker& worker) {
    constexpr size_t kCount = 30'000;
    Telemetry telemetry;
    worker.options.telemetry = &telemetry;
    Communicator comm = worker.connect();
    expectAllReduce(comm, kCount);
    const OperationCounters& counters =
        telemetry.getCounters(worker.options.backend, Operation::AllReduce);
    EXPECT_EQ(counters.durations.count(), worker.size > 1 ? 1 : 0);
    EXPECT_EQ(counters.bytesSent.get(),
              2 * kCount * sizeof(float) * (worker.size - 1) / worker.size);
    EXPECT_EQ(telemetry.getCommunicationTotals().bytes, counters.bytesSent.get());
  });
}

INSTANTIATE_TEST_SUITE_P(, Collective, GroupTest::combineConfigs({1, 2, 3, 5}),
                         GroupTest::getConfigName);

INSTANTIATE_TEST_SUITE_P(ThreadsAndMpi, Collective,
                         GroupTest::combineConfigs({3}, {TestSetup::Threads, TestSetup::Mpi}),
                         GroupTest::getConfigName);

using PointToPoint = GroupTest;

TEST_P(PointToPoint, DeliversInOrderBetweenEveryPair) {
  runOnEachRank([](Communicator& comm) {
    for (int pair = 0; pair < comm.size() * comm.size(); ++pair) {
      const int from = pair / comm.size();
      const int to = pair % comm.size();
      if (from == to || (comm.rank() != from && comm.rank() != to)) continue;
      for (const size_t count : kElementCounts) {
        auto data = makeSmallIntegers<float>(comm.rank(), count);
        if (comm.rank() == from) {
          comm.send(std::span(data), to);
        } else {
          comm.receive(std::span(data), from);
        }
        EXPECT_TRUE(haveSameBits(data, makeSmallIntegers<float>(from, count)));
      }
    }
    comm.barrier();  // On NCCL, a rank that exits aborts the transfers between the others.
  });
}

TEST_P(PointToPoint, ExchangesAroundARingMoreThanAnyBufferHolds) {
  runOnEachRank([](Communicator& comm) {
    const auto countFrom = [](int rank) { return 3'000'001 + static_cast<size_t>(rank) * 70'001; };
    const int from = getRingNeighbor(comm.rank(), -1, comm.size());
    auto outgoing = makeSmallIntegers<float>(comm.rank(), countFrom(comm.rank()));
    std::vector<float> incoming(countFrom(from));
    comm.exchange(std::span(outgoing), getRingNeighbor(comm.rank(), 1, comm.size()),
                  std::span(incoming), from);
    EXPECT_TRUE(haveSameBits(incoming, makeSmallIntegers<float>(from, incoming.size())));
  });
}

TEST_P(PointToPoint, DeliversWhatASenderSentJustBeforeItExited) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    auto data = makeSmallIntegers<float>(worker.rank, kMaxCount);
    if (worker.rank > 0) return comm.send(std::span(data), 0);
    for (int from = 1; from < worker.size; ++from) {
      std::this_thread::sleep_for(50ms);
      comm.receive(std::span(data), from);
      EXPECT_TRUE(haveSameBits(data, makeSmallIntegers<float>(from, kMaxCount)));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, PointToPoint, GroupTest::combineConfigs({2, 3, 5}),
                         GroupTest::getConfigName);
INSTANTIATE_TEST_SUITE_P(ThreadsAndMpi, PointToPoint,
                         GroupTest::combineConfigs({3}, {TestSetup::Threads, TestSetup::Mpi}),
                         GroupTest::getConfigName);

}  // namespace
}  // namespace lockstep
