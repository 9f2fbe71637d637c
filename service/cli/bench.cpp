#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "collective/communicator.h"
#include "collective/fork_store.h"
#include "device/gpus.h"
#include "device/host_staging_buffer.h"
#include "protocol/json.h"

namespace lockstep {
namespace {

// Returns the median time of an all-reduce of the device memory `buffer`, in microseconds. The
// buffer is rewritten before each call, as a gradient is: an unchanged buffer would stay in the
// peers' CPU caches, and make the shm backend look faster than it is in training.
double timeAllReduce(Communicator& comm, Device& device, std::span<float> buffer) {
  const size_t callCount = std::clamp<size_t>(200'000'000 / (buffer.size() + 20'000), 10, 5'000);
  const OptionalStream stream =
      device.accelerator() == nullptr ? OptionalStream() : Stream::Compute;
  HostStagingBuffer staging(device);
  std::vector<double> microseconds;
  for (size_t call = 0; call < callCount; ++call) {
    const auto value = static_cast<float>(call);
    std::ranges::fill(staging.copyToHost(buffer), value);
    staging.copyToDevice();
    comm.barrier();
    const TimePoint startTime = Clock::now();
    comm.allReduce(buffer, Reduction::Sum, stream);
    comm.synchronize();
    const Duration duration = Clock::now() - startTime;
    if (call >= callCount / 5) microseconds.push_back(1e6 * toSeconds(duration));
    const float expected = value * static_cast<float>(comm.size());
    const std::span<float> result = staging.copyToHost(buffer);
    ensure(result.empty() || (result.front() == expected && result.back() == expected),
           "the all-reduce returns the sum");
  }
  std::ranges::sort(microseconds);
  return microseconds[microseconds.size() / 2];
}

// Only rank 0 checks the GPU count, so that the error is reported once. The check cannot precede
// the fork, because a forked child cannot use CUDA once its parent has initialized it.
void lockGpu(std::optional<GpuLock>& lock, int workerCount, Store& store, int rank) {
  prepareNccl("127.0.0.1");
  if (rank == 0) {
    checkGpuCount(workerCount);
    store.set("job", generateRandomToken());
  }
  lock.emplace(store.get("job", Clock::now() + 5min, {}));
}

BackendKind parseBenchBackend(const std::string& name) {
  if (name == "nccl") return BackendKind::Nccl;
  return name == "auto" || name == "shm" ? BackendKind::Shm : BackendKind::Gloo;
}

std::vector<double> timeAllSizes(const BenchAllReduceArguments& arguments, Store& store, int rank) {
  const BackendKind backend = parseBenchBackend(arguments.backend);
  std::optional<GpuLock> gpu;
  if (backend == BackendKind::Nccl) lockGpu(gpu, arguments.workers, store, rank);
  const std::unique_ptr<Device> device = gpu ? openGpu(gpu->index()) : openCpuDevice();
  const size_t maxCount = std::max<size_t>(std::ranges::max(arguments.floats), 1);
  const SharedMemory sharedMemory(arguments.shared ? maxCount * sizeof(float) : 0);
  const DeviceArray<float> deviceMemory(*device, arguments.shared ? 0 : maxCount);
  Communicator comm(store, rank, arguments.workers, *device, {.backend = backend});
  if (arguments.shared) comm.registerMemory(sharedMemory);
  const std::span buffer =
      arguments.shared ? sharedMemory.mapping().as<float>() : deviceMemory.span();
  std::vector<double> times;
  times.reserve(arguments.floats.size());
  for (const size_t count : arguments.floats) {
    times.push_back(timeAllReduce(comm, *device, buffer.first(count)));
  }
  comm.barrier();
  return times;
}

}  // namespace

int benchAllReduce(const BenchAllReduceArguments& arguments) {
  if (arguments.shared && arguments.backend == "nccl") {
    throw InputError("--shared: registers host memory, so it cannot be used with --backend nccl");
  }
  const size_t bytes = std::ranges::max(arguments.floats) * sizeof(float) * arguments.workers;
  if (bytes > getUsableMemoryBytes()) {
    throw InputError("--floats: the buffers need {}, more than this machine's memory of {}",
                     formatBytes(static_cast<double>(bytes)),
                     formatBytes(static_cast<double>(getUsableMemoryBytes())));
  }
  ForkStore store;
  for (int rank = 1; rank < arguments.workers; ++rank) {
    if (checkSyscall(fork(), "fork") != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    timeAllSizes(arguments, store, rank);
    return 0;
  }
  const std::vector<double> times = timeAllSizes(arguments, store, 0);
  while (wait(nullptr) > 0) {
  }

  Json rows = Json::array();
  if (!arguments.json) fmt::print("{:>12} {:>14} {:>8}\n", "floats", "microseconds", "GB/s");
  for (size_t i = 0; i < times.size(); ++i) {
    const size_t floats = arguments.floats[i];
    rows.push_back({{"floats", floats}, {"microseconds", times[i]}});
    if (arguments.json) continue;
    fmt::print("{:>12} {:>14.2f} {:>8.2f}\n", floats, times[i],
               static_cast<double>(floats * sizeof(float)) / times[i] / 1e3);
  }
  if (arguments.json) fmt::print("{}\n", toJsonString(rows));
  return 0;
}

}  // namespace lockstep
