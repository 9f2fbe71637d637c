#pragma once

#include <functional>
#include <string>
#include <tuple>

#include <gtest/gtest.h>

#include "collective/communicator.h"
#include "fake_gpu/directory_store.h"

namespace lockstep {

// One process of a group under test.
struct TestWorker {
  int rank;
  int size;
  DirectoryStore& store;
  Device& device;
  // These timeouts exceed the test's timeout, so none can be mistaken for failure detection.
  CommunicatorOptions options;

  bool isLast() const { return rank == size - 1; }
  Communicator connect() const { return {store, rank, size, device, options}; }

  // These methods synchronize workers through `store`, not the communicator under test.
  void signalEvent(const std::string& event) const;
  void waitForEvent(const std::string& event, int from) const;
  void waitForAll(const std::string& event) const;

  // Raises SIGKILL, which the test does not count as a failure.
  [[noreturn]] void die() const;
  // Raises SIGSTOP. The process is killed once all others have exited.
  [[noreturn]] void freeze() const;
};

// A backend and a device.
enum class TestSetup : uint8_t { Shm, Gloo, Nccl, GlooWithGpus, Threads, Mpi };
// A TestSetup and a world size.
using GroupConfig = std::tuple<TestSetup, int>;

// A suite whose tests run on each of several backends and worker counts.
class GroupTest : public testing::TestWithParam<GroupConfig> {
 public:
  static auto combineConfigs(const std::vector<int>& sizes,
                             const std::vector<TestSetup>& setups = {
                                 TestSetup::Shm, TestSetup::Gloo, TestSetup::Nccl}) {
    return testing::Combine(testing::ValuesIn(setups), testing::ValuesIn(sizes));
  }
  static std::string getConfigName(const testing::TestParamInfo<GroupConfig>& config);

 protected:
  static bool isOnNccl() { return std::get<0>(GetParam()) == TestSetup::Nccl; }
  // Runs `body` in a process or thread for each rank. A failed expectation there fails the test.
  static void runOnEachWorker(const std::function<void(TestWorker&)>& body);
  // Like runOnEachWorker, but passes `body` a connected communicator.
  static void runOnEachRank(const std::function<void(Communicator&)>& body);
};

}  // namespace lockstep
