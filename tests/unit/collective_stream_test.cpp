// Tests collectives on device memory, on Stream::Compute and Stream::Comm.

#include "base/error.h"
#include "support/accelerators.h"
#include "support/values.h"
#include "support/workers.h"

namespace lockstep {
namespace {

std::vector<float> sumSmallIntegers(int rankCount, size_t count) {
  std::vector<float> sums(count);
  for (int rank = 0; rank < rankCount; ++rank) {
    for (size_t i = 0; i < count; ++i) sums[i] += static_cast<float>(makeSmallInteger(rank, i));
  }
  return sums;
}

class DeviceCollective : public GroupTest {
 protected:
  using Collective = std::function<void(Communicator&, TypedSpan, Stream)>;
  using Check = std::function<void(const Communicator&, std::span<const float>)>;

  // Runs `collective` on makeSmallIntegers(rank), in sizes that split evenly and unevenly over the
  // ranks.
  static void runAndCheck(const Collective& collective, const Check& check) {
    runOnEachWorker([&](const TestWorker& worker) {
      Communicator comm = worker.connect();
      for (const Stream stream : {Stream::Compute, Stream::Comm}) {
        for (const size_t count : {2, 600, 40'001}) {
          const auto data =
              makeDeviceArray(worker.device, makeSmallIntegers<float>(worker.rank, count));
          collective(comm, data.span(), stream);
          if (stream == Stream::Comm) comm.waitForCommStream();
          check(comm, copyToVector(worker.device, data.span()));
        }
      }
      comm.barrier();
    });
  }
};

TEST_P(DeviceCollective, AllReduce) {
  runAndCheck([](Communicator& comm, TypedSpan data,
                 Stream stream) { comm.allReduce(data, Reduction::Sum, stream); },
              [](const Communicator& comm, std::span<const float> result) {
                EXPECT_TRUE(haveSameBits(result, sumSmallIntegers(comm.size(), result.size())));
              });
}

TEST_P(DeviceCollective, Broadcast) {
  runAndCheck(
      [](Communicator& comm, TypedSpan data, Stream stream) { comm.broadcast(data, 1, stream); },
      [](const Communicator& /*comm*/, std::span<const float> result) {
        EXPECT_TRUE(haveSameBits(result, makeSmallIntegers<float>(1, result.size())));
      });
}

TEST_P(DeviceCollective, ReduceScatterThenAllGather) {
  runAndCheck(
      [](Communicator& comm, TypedSpan data, Stream stream) {
        comm.reduceScatter(data, Reduction::Sum, Stream::Compute);
        comm.allGather(data, stream);
      },
      [](const Communicator& comm, std::span<const float> result) {
        EXPECT_TRUE(haveSameBits(result, sumSmallIntegers(comm.size(), result.size())));
      });
}

TEST_P(DeviceCollective, ReduceScatterInBuckets) {
  runAndCheck(
      [](Communicator& comm, TypedSpan data, Stream stream) {
        const size_t boundary = data.count * 3 / 5;
        for (const IndexRange bucket : {IndexRange{boundary, data.count}, {0, boundary}}) {
          comm.reduceScatter(data[bucket], Reduction::Sum, stream, {bucket.begin, data.count});
        }
      },
      [](const Communicator& comm, std::span<const float> result) {
        const IndexRange shard = getEvenRange(result.size(), comm.rank(), comm.size());
        const std::vector<float> expected = sumSmallIntegers(comm.size(), result.size());
        EXPECT_TRUE(haveSameBits(result.subspan(shard.begin, shard.size()),
                                 std::span(expected).subspan(shard.begin, shard.size())));
      });
}

TEST_P(DeviceCollective, ExchangeAroundARing) {
  runAndCheck(
      [](Communicator& comm, TypedSpan data, Stream stream) {
        const size_t half = data.count / 2;
        comm.exchange(data[{0, half}], getRingNeighbor(comm.rank(), 1, comm.size()),
                      data[{data.count - half, data.count}],
                      getRingNeighbor(comm.rank(), -1, comm.size()), stream);
      },
      [](const Communicator& comm, std::span<const float> result) {
        const int source = getRingNeighbor(comm.rank(), -1, comm.size());
        const size_t half = result.size() / 2;
        EXPECT_TRUE(haveSameBits(result.last(half), makeSmallIntegers<float>(source, half)));
      });
}

INSTANTIATE_TEST_SUITE_P(, DeviceCollective,
                         GroupTest::combineConfigs({2, 3},
                                                   {TestSetup::Shm, TestSetup::Gloo,
                                                    TestSetup::Nccl, TestSetup::GlooWithGpus}),
                         GroupTest::getConfigName);
INSTANTIATE_TEST_SUITE_P(Mpi, DeviceCollective, GroupTest::combineConfigs({3}, {TestSetup::Mpi}),
                         GroupTest::getConfigName);

using NcclAbortCheck = GroupTest;

// Ranks 0 and 1 share a child communicator. Rank 2 detects that child's abort only through the
// parent communicator.
TEST_P(NcclAbortCheck, CoversTheCollectivesOfAChildCommunicator) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    const std::unique_ptr<Communicator> child = comm.split(worker.rank / 2);
    const DeviceArray<float> data(worker.device, 1000);
    child->allReduce(data.span(), Reduction::Sum, Stream::Compute);
    comm.barrier();
    worker.waitForAll("reduced");
    if (worker.rank == 0) child->abortAndWait();
    EXPECT_THROW(comm.barrier(), PeerLost);
    worker.waitForAll("failed");
  });
}

INSTANTIATE_TEST_SUITE_P(, NcclAbortCheck, GroupTest::combineConfigs({3}, {TestSetup::Nccl}),
                         GroupTest::getConfigName);

}  // namespace
}  // namespace lockstep
