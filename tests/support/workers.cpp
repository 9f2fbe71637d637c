#include "support/workers.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/process.h"
#include "collective/mpi.h"
#include "pod/worker_launch.h"
#include "support/accelerators.h"
#include "support/temporary_directory.h"

namespace lockstep {
namespace {

constexpr unsigned kTimeoutSeconds = 60;
constexpr Duration kLongTimeout = 1h;

std::string getEventKey(const std::string& event, int rank) {
  return fmt::format("event/{}/{}", event, rank);
}

// Skips the destructors of everything that was inherited from the test's own process.
[[noreturn]] void exitWithTestResult() {
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
}

[[noreturn]] void exitBySignal(int number) {
  if (!testing::Test::HasFailure()) raise(number);
  exitWithTestResult();
}

struct SetupTraits {
  std::string_view name;
  BackendKind backend;
  bool hasGpus;
};

SetupTraits getSetupTraits(TestSetup setup) {
  constexpr std::array<SetupTraits, 6> kSetups{{{"shm", BackendKind::Shm, false},
                                                {"gloo", BackendKind::Gloo, false},
                                                {"nccl", BackendKind::Nccl, true},
                                                {"glooWithGpus", BackendKind::Gloo, true},
                                                {"threads", BackendKind::Threads, false},
                                                {"mpi", BackendKind::Mpi, false}}};
  return kSetups[std::to_underlying(setup)];
}

void runRank(GroupConfig config, int rank, DirectoryStore& store,
             const std::function<void(TestWorker&)>& body, Mpi* mpi = nullptr) {
  SCOPED_TRACE(fmt::format("rank {}", rank));
  try {
    const SetupTraits setup = getSetupTraits(std::get<TestSetup>(config));
    const std::unique_ptr<Device> device =
        setup.hasGpus ? openAcceleratorUnderTest() : openCpuDevice();
    TestWorker worker{rank,
                      std::get<int>(config),
                      store,
                      *device,
                      {.backend = setup.backend,
                       .connectTimeout = kLongTimeout,
                       .stallTimeout = kLongTimeout,
                       .linkTimeout = kLongTimeout,
                       .mpi = mpi}};
    body(worker);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught: " << error.what();
  }
}

// Reruns the current test under mpirun, once per rank. In those processes, isUnderMpirun() is true.
void runUnderMpirun(GroupConfig config, const Path& directory,
                    const std::function<void(TestWorker&)>& body) {
  constexpr const char* kStoreEnvVar = "LOCKSTEP_TEST_STORE";
  if (isUnderMpirun()) {
    alarm(kTimeoutSeconds);
    DirectoryStore store(requireEnv(kStoreEnvVar));
    const std::unique_ptr<Mpi> mpi = openMpi();
    return runRank(config, mpi->rank(), store, body, mpi.get());
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  Command mpirun = planLaunches("mpi", std::get<int>(config)).front().command;
  mpirun.arguments.back() = std::filesystem::canonical("/proc/self/exe");
  mpirun.arguments.emplace_back("--gtest_brief=1");
  mpirun.arguments.push_back(
      fmt::format("--gtest_filter={}.{}", test.test_suite_name(), test.name()));
  mpirun.environment[kStoreEnvVar] = directory;
  EXPECT_TRUE(Process::start(mpirun).wait().succeeded());
}

void expectAllToPass(const std::vector<pid_t>& workers, const DirectoryStore& store) {
  std::vector<pid_t> frozen;
  for (int rank = 0; rank < std::ssize(workers); ++rank) {
    int status = 0;
    checkSyscall(waitpid(workers[rank], &status, WUNTRACED), "waitpid");
    if (WIFSTOPPED(status)) {
      frozen.push_back(workers[rank]);
    } else if (!store.has(getEventKey("dies", rank)) || WIFEXITED(status)) {
      const ExitStatus exit{.code = WEXITSTATUS(status), .signal = WTERMSIG(status)};
      EXPECT_TRUE(exit.succeeded()) << "rank " << rank << " " << exit.describe();
    }
  }
  for (const pid_t worker : frozen) {
    kill(worker, SIGKILL);
    waitpid(worker, nullptr, 0);
  }
}

}  // namespace

void TestWorker::signalEvent(const std::string& event) const {
  store.set(getEventKey(event, rank), "");
}

void TestWorker::waitForEvent(const std::string& event, int from) const {
  store.get(getEventKey(event, from), Clock::now() + kLongTimeout, {});
}

void TestWorker::waitForAll(const std::string& event) const {
  signalEvent(event);
  for (int peer = 0; peer < size; ++peer) waitForEvent(event, peer);
}

void TestWorker::die() const {
  signalEvent("dies");
  exitBySignal(SIGKILL);
}

void TestWorker::freeze() const {
  signalEvent("freezes");
  exitBySignal(SIGSTOP);
}

std::string GroupTest::getConfigName(const testing::TestParamInfo<GroupConfig>& config) {
  const auto [setup, size] = config.param;
  return fmt::format("{}{}", getSetupTraits(setup).name, size);
}

void GroupTest::runOnEachWorker(const std::function<void(TestWorker&)>& body) {
  const TemporaryDirectory directory;
  DirectoryStore store(directory.path());
  std::fflush(nullptr);
  const auto [setup, size] = GetParam();
  if (setup == TestSetup::Mpi) return runUnderMpirun(GetParam(), directory.path(), body);
  std::vector<pid_t> workers;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    if (setup == TestSetup::Threads) {
      threads.emplace_back([&, rank] { runRank(GetParam(), rank, store, body); });
      continue;
    }
    workers.push_back(checkSyscall(fork(), "fork"));
    if (workers.back() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kTimeoutSeconds);
    runRank(GetParam(), rank, store, body);
    exitWithTestResult();
  }
  expectAllToPass(workers, store);
}

void GroupTest::runOnEachRank(const std::function<void(Communicator&)>& body) {
  runOnEachWorker([&](const TestWorker& worker) {
    Communicator comm = worker.connect();
    body(comm);
  });
}

}  // namespace lockstep
