// Every NCCL call is in this file.

#include <nccl.h>

#include <future>
#include <mutex>
#include <thread>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/spin.h"
#include "device/cuda/cuda_device.h"

namespace lockstep::cuda {
namespace {

using UniqueIdBytes = std::array<uint8_t, sizeof(ncclUniqueId)>;

// A usage error would recur on a retry, so it is an InputError. Any other error may be caused by a
// failed peer or network link.
void checkNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string cause =
      fmt::format("NCCL: {}: {}", ncclGetErrorString(result), ncclGetLastError(nullptr));
  if (result == ncclInvalidUsage || result == ncclInvalidArgument) throw InputError("{}", cause);
  throw BackendFailed(cause);
}

ncclDataType_t toNcclType(DType type) {
  // clang-format off
  switch (type) {
    case DType::F32: return ncclFloat32;
    case DType::F64: return ncclFloat64;
    case DType::I8: return ncclInt8;
    case DType::I32: return ncclInt32;
    case DType::I64: return ncclInt64;
    case DType::U8: return ncclUint8;
    case DType::U32: return ncclUint32;
    case DType::U64: return ncclUint64;
    case DType::BF16: return ncclBfloat16;
    case DType::I16: case DType::U16: break;
  }
  // clang-format on
  failAssertion("NCCL has no data type for DType::I16 or DType::U16", __FILE__, __LINE__);
}

bool haveEqualSizes(std::span<const TypedSpan> shards) {
  return std::ranges::all_of(shards,
                             [&](TypedSpan shard) { return shard.count == shards.front().count; });
}

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(const CudaDevice& device) : device_(device) {}

  ~NcclTransport() override {
    abort();
    waitForAbort();
  }

  std::string createUniqueId() override {
    ncclUniqueId id{};
    checkNccl(ncclGetUniqueId(&id));
    return nlohmann::json(std::bit_cast<UniqueIdBytes>(id)).dump();
  }

  void initialize(const std::string& uniqueId, int rank, int size) override {
    rank_ = rank;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const auto id =
        std::bit_cast<ncclUniqueId>(nlohmann::json::parse(uniqueId).get<UniqueIdBytes>());
    call([&](cudaStream_t /*stream*/) {
      check(cudaGetDevice(&deviceIndex_), "cudaGetDevice");
      return ncclCommInitRankConfig(&comm_, size, id, rank, &config);
    });
  }

  void allReduce(TypedSpan input, std::byte* result) override {
    call([&](cudaStream_t stream) {
      return ncclAllReduce(input.data, result, input.count, toNcclType(input.type), ncclSum, comm_,
                           stream);
    });
  }

  // ncclReduceScatter needs equal shards. Otherwise each shard is reduced to its owner.
  void reduceScatter(std::span<const TypedSpan> shards) override {
    const TypedSpan local = shards[rank_];
    const ncclDataType_t type = toNcclType(local.type);
    callInGroup([&](cudaStream_t stream) {
      if (haveEqualSizes(shards)) {
        ncclReduceScatter(shards.front().data, local.data, local.count, type, ncclSum, comm_,
                          stream);
        return;
      }
      for (int root = 0; root < std::ssize(shards); ++root) {
        const TypedSpan shard = shards[root];
        if (shard.count == 0) continue;
        ncclReduce(shard.data, shard.data, shard.count, type, ncclSum, root, comm_, stream);
      }
    });
  }

  // ncclAllGather needs equal shards. Otherwise each owner broadcasts its shard.
  void allGather(std::span<const TypedSpan> shards) override {
    callInGroup([&](cudaStream_t stream) {
      if (haveEqualSizes(shards)) {
        const Bytes local = shards[rank_].bytes();
        ncclAllGather(local.data(), shards.front().data, local.size(), ncclUint8, comm_, stream);
        return;
      }
      for (int root = 0; root < std::ssize(shards); ++root) {
        const Bytes shard = shards[root].bytes();
        if (shard.empty()) continue;
        ncclBroadcast(shard.data(), shard.data(), shard.size(), ncclUint8, root, comm_, stream);
      }
    });
  }

  void broadcast(Bytes data, int root) override {
    call([&](cudaStream_t stream) {
      return ncclBroadcast(data.data(), data.data(), data.size(), ncclUint8, root, comm_, stream);
    });
  }

  void sendRecv(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    callInGroup([&](cudaStream_t stream) {
      for (const auto& [bytes, peer] : sends) {
        if (!bytes.empty()) ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream);
      }
      for (const auto& [bytes, peer] : receives) {
        if (!bytes.empty()) ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream);
      }
    });
  }

  bool pollReady() override {
    const std::scoped_lock lock(mutex_);
    throwIfAborted();
    return pollReadyLocked();
  }

  // ncclCommAbort unblocks the streams at once. But it returns only after every graph that captured
  // the communicator is destroyed, and may wait for an unresponsive peer on this host, so it runs
  // on a thread of its own.
  void abort() override {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(isAborted_, true) || comm_ == nullptr) return;
    std::packaged_task<void()> task([comm = comm_, deviceIndex = deviceIndex_] {
      // A new thread's current device is GPU 0, on which NCCL would create a context.
      cudaSetDevice(deviceIndex);
      ncclCommAbort(comm);
    });
    abortResult_ = task.get_future();
    std::thread(std::move(task)).detach();
  }

  void waitForAbort() override {
    if (abortResult_.valid()) std::exchange(abortResult_, {}).wait_for(2s);
  }

 private:
  // The caller holds mutex_, so no NCCL call is in progress when abort() begins, and none starts
  // afterwards.
  void throwIfAborted() const {
    if (isAborted_) throw PeerLost("the communicator was aborted");
  }

  // This function must make no CUDA call, because another thread may be blocked inside CUDA until
  // abort() is called.
  bool pollReadyLocked() const {
    ncclResult_t state = ncclSuccess;
    checkNccl(ncclCommGetAsyncError(comm_, &state));
    checkNccl(state);
    return state == ncclSuccess;
  }

  template <typename Function>
  void call(const Function& function) {
    cudaStream_t stream = device_.getContext(Stream::Comm).stream;
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
    const std::scoped_lock lock(mutex_);
    throwIfAborted();
    checkNccl(function(stream));
    // A graph capture must not end while NCCL's launch thread is still adding nodes to the graph.
    // This wait depends on no peer, because the same call has run before and has set up its
    // connections, and prepareNccl sets NCCL_GRAPH_REGISTER=0. It therefore cannot block abort(),
    // which needs mutex_.
    if (capture != cudaStreamCaptureStatusNone) {
      sleepPollUntil([this] { return pollReadyLocked(); });
    }
  }

  // The calls of a group run concurrently. ncclGroupEnd returns the error of any of them.
  template <typename Function>
  void callInGroup(const Function& function) {
    call([&](cudaStream_t stream) {
      checkNccl(ncclGroupStart());
      function(stream);
      return ncclGroupEnd();
    });
  }

  const CudaDevice& device_;
  int deviceIndex_ = 0;
  int rank_ = 0;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  bool isAborted_ = false;
  std::future<void> abortResult_;
};

}  // namespace

std::unique_ptr<Transport> CudaDevice::makeTransport() {
  return std::make_unique<NcclTransport>(*this);
}

}  // namespace lockstep::cuda
