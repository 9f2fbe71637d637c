#include "device/gpus.h"

#include <sys/socket.h>

#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/module.h"
#include "base/process.h"

namespace lockstep {
namespace {

// Tests set this variable to run more workers than there are GPUs.
bool isGpuSharingEnabled() {
  return !getEnvOr("LOCKSTEP_SHARE_GPUS", "").empty();
}

template <typename Function>
Function* loadCudaFunction(const char* name) {
  if (!hasModule("cuda.so")) {
    throw InputError(
        "spec.device: this Lockstep was built without CUDA; use the GPU image, or build it where "
        "nvcc, cuDNN and NCCL are installed");
  }
  return withContext("spec.device", [&] { return loadModuleFunction<Function>("cuda.so", name); });
}

int countGpus() {
  return loadCudaFunction<decltype(lockstepCountGpus)>("lockstepCountGpus")();
}

// Binds an abstract Unix socket as a host-wide lock, which Linux releases when the process exits.
FileDescriptor tryLockName(const std::string& name) {
  FileDescriptor lock(checkSyscall(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  return callWithAbstractAddress(bind, lock, name) == 0 ? std::move(lock) : FileDescriptor();
}

}  // namespace

void checkGpuCount(int workerCount) {
  if (const int gpuCount = countGpus(); gpuCount < workerCount && !isGpuSharingEnabled()) {
    throw InputError(
        "spec.device: too few GPUs: {} workers need one each, and there {}; lower replicas or "
        "workersPerPod",
        workerCount, gpuCount == 1 ? "is 1" : fmt::format("are {}", gpuCount));
  }
}

void prepareNccl(const std::string& localAddress) {
  // A job on one machine must not make NCCL listen on an external interface.
  if (localAddress.starts_with("127.")) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  // Buffer registration would make graph capture communicate with the peers.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/1);
  // NCCL rejects two ranks on one GPU, unless they appear to be on different hosts.
  if (isGpuSharingEnabled()) setenv("NCCL_HOSTID", generateRandomToken().c_str(), /*replace=*/1);
}

GpuLock::GpuLock(const std::string& job) {
  const int gpuCount = countGpus();
  for (int attempt = 1; !tryLock(job, gpuCount, /*mustBeUnused=*/true) &&
                        !tryLock(job, gpuCount, /*mustBeUnused=*/false) && !isGpuSharingEnabled();
       ++attempt) {
    if (attempt == 100) logLine("lockstep-worker: waiting for another worker to free its GPU");
    std::this_thread::sleep_for(50ms);
  }
}

bool GpuLock::tryLock(const std::string& job, int gpuCount, bool mustBeUnused) {
  for (int index = 0; index < gpuCount; ++index) {
    FileDescriptor jobLock = tryLockName(fmt::format("gpu/{}/{}", index, job));
    if (!jobLock) continue;
    FileDescriptor hostLock = tryLockName(fmt::format("gpu/{}", index));
    if (!hostLock && mustBeUnused) continue;
    index_ = index;
    jobLock_ = std::move(jobLock);
    hostLock_ = std::move(hostLock);
    return true;
  }
  return false;
}

std::unique_ptr<Accelerator> openGpu(int index) {
  auto* open = loadCudaFunction<decltype(lockstepOpenGpu)>("lockstepOpenGpu");
  return std::unique_ptr<Accelerator>(open(index, openCpuDevice().release()));
}

}  // namespace lockstep
