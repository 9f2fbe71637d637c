// Every call to MPI is in this file.

#include <climits>
#include <condition_variable>
#include <cstring>
#include <thread>

#include <mpi.h>

#include "base/error.h"
#include "base/log.h"
#include "collective/mpi.h"

namespace lockstep {
namespace {

constexpr size_t kMaxBytesPerCall = size_t{1} << 30;

int toMpiCount(size_t count) {
  if (count > INT_MAX)
    throw InputError("an MPI call has {} elements; the limit is {}", count, INT_MAX);
  return static_cast<int>(count);
}

MPI_Datatype toMpiType(DType type) {
  return std::array{MPI_FLOAT,   MPI_DOUBLE,  MPI_INT8_T,   MPI_INT16_T,  MPI_INT32_T,
                    MPI_INT64_T, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T}
      .at(std::to_underlying(type));
}

// MPI_MAX drops NaN, and MPI_SUM saturates on short integers. A custom MPI_Op therefore calls
// Device::reduce for Max, Min and sums of 8- or 16-bit integers.
struct CustomReduction {
  Device* device;
  Reduction reduction;
  DType type;
};
thread_local CustomReduction customReduction;

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is MPI's.
void applyCustomReduction(void* inputs, void* results, int* count, MPI_Datatype* /*type*/) {
  const auto [device, reduction, type] = customReduction;
  const std::array operands{TypedSpan(static_cast<std::byte*>(inputs), *count, type),
                            TypedSpan(static_cast<std::byte*>(results), *count, type)};
  device->reduce(reduction, 1, operands, {&operands[1], 1});
}

// Terminates the process if one MPI call exceeds the stall timeout, or kTimeoutAfterAbort once an
// abort has been requested.
class Watchdog {
 public:
  explicit Watchdog(const CommunicatorOptions& options)
      : abort_(options.stop),
        stallTimeout_(options.stallTimeout),
        thread_([this](const std::stop_token& stop) { watch(stop); }) {}

  template <typename Call>
  void run(const Call& call) {
    ++transitionCount_;
    call();
    ++transitionCount_;
  }

 private:
  void watch(const std::stop_token& stop) const {
    constexpr Duration kTimeoutAfterAbort = 2s;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any timer;
    uint64_t lastCount = 0;
    TimePoint lastProgressTime = Clock::now();
    while (!timer.wait_for(lock, stop, 250ms, [&] { return stop.stop_requested(); })) {
      if (const uint64_t now = transitionCount_;
          std::exchange(lastCount, now) != now || now % 2 == 0) {
        lastProgressTime = Clock::now();
      }
      const Duration timeout = abort_.stop_requested() ? kTimeoutAfterAbort : stallTimeout_;
      if (Clock::now() - lastProgressTime < timeout) continue;
      logLine(
          "lockstep-worker: a peer did not respond within {:g} s, and MPI cannot continue without "
          "it",
          toSeconds(timeout));
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::stop_token abort_;
  Duration stallTimeout_;
  std::atomic<uint64_t> transitionCount_ = 0;  // Odd while an MPI call is in progress.
  std::jthread thread_;
};

class MpiBackend final : public Backend {
 public:
  MpiBackend(const RendezvousContext& context, int rankInWorld, MPI_Op customOperation)
      : rank_(context.rank),
        size_(context.size),
        device_(context.device),
        customOperation_(customOperation),
        watchdog_(context.options) {
    // Exchange the MPI_COMM_WORLD ranks of the members through the rendezvous store.
    context.publish(std::to_string(rankInWorld));
    const TimePoint deadline = Clock::now() + context.options.connectTimeout;
    std::vector<int> ranks(static_cast<size_t>(size_));
    for (int peer = 0; peer < size_; ++peer) {
      ranks[peer] = std::stoi(context.getPublishedValue(peer, deadline));
    }
    MPI_Group world = MPI_GROUP_NULL;
    MPI_Group group = MPI_GROUP_NULL;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, size_, ranks.data(), &group);
    watchdog_.run([&] { MPI_Comm_create_group(MPI_COMM_WORLD, group, 0, &comm_); });
    MPI_Group_free(&group);
    MPI_Group_free(&world);
  }

  ~MpiBackend() override { MPI_Comm_free(&comm_); }

  void allReduce(TypedSpan data, Reduction reduction) override {
    bytesSent_ += getAllReduceBytes(data.bytes().size(), size_);
    forEachChunk(data, kMaxBytesPerCall, [&](TypedSpan chunk) {
      watchdog_.run([&] {
        MPI_Allreduce(MPI_IN_PLACE, chunk.data, toMpiCount(chunk.count), toMpiType(data.type),
                      selectOperation(reduction, data.type), comm_);
      });
    });
    finishAverage(data, reduction);
  }

  void broadcast(Bytes data, int root) override {
    if (rank_ == root) bytesSent_ += data.size();
    forEachChunk(asTypedSpan(data), kMaxBytesPerCall, [&](TypedSpan chunk) {
      watchdog_.run([&] { MPI_Bcast(chunk.data, toMpiCount(chunk.count), MPI_BYTE, root, comm_); });
    });
  }

  void allGather(TypedSpan data) override {
    computeCountsAndOffsets(data, {});
    watchdog_.run([&] {
      MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data.data, counts_.data(), offsets_.data(),
                     toMpiType(data.type), comm_);
    });
  }

  void reduceScatter(TypedSpan data, Reduction reduction, Partition partition) override {
    computeCountsAndOffsets(data, partition);
    watchdog_.run([&] {
      MPI_Reduce_scatter(MPI_IN_PLACE, data.data, counts_.data(), toMpiType(data.type),
                         selectOperation(reduction, data.type), comm_);
    });
    // With MPI_IN_PLACE, the result is at the start of `data`. Move it to this rank's shard.
    const TypedSpan local = partition.getShard(data, rank_, size_);
    std::memmove(local.data, data.data, local.bytes().size());
    finishAverage(local, reduction);
  }

  void barrier() override {
    watchdog_.run([&] { MPI_Barrier(comm_); });
  }

  void sendRecv(Transfer outgoing, Transfer incoming) override {
    bytesSent_ += outgoing.bytes.size();
    const auto getPeer = [](Transfer chunk) {
      return chunk.bytes.empty() ? MPI_PROC_NULL : chunk.peer;
    };
    while (!outgoing.bytes.empty() || !incoming.bytes.empty()) {
      const Transfer sent = takeChunk(outgoing, kMaxBytesPerCall);
      const Transfer received = takeChunk(incoming, kMaxBytesPerCall);
      watchdog_.run([&] {
        MPI_Sendrecv(sent.bytes.data(), toMpiCount(sent.bytes.size()), MPI_BYTE, getPeer(sent), 0,
                     received.bytes.data(), toMpiCount(received.bytes.size()), MPI_BYTE,
                     getPeer(received), 0, comm_, MPI_STATUS_IGNORE);
      });
    }
  }

  uint64_t bytesSent() const override { return bytesSent_; }

 private:
  MPI_Op selectOperation(Reduction reduction, DType type) const {
    customReduction = {&device_, reduction, type};
    const bool isSum = reduction == Reduction::Sum || reduction == Reduction::Average;
    return isSum && getElementSize(type) >= sizeof(float) ? MPI_SUM : customOperation_;
  }

  void finishAverage(TypedSpan sum, Reduction reduction) const {
    if (reduction == Reduction::Average) device_.reduce(reduction, size_, {&sum, 1}, {&sum, 1});
  }

  void computeCountsAndOffsets(TypedSpan data, Partition partition) {
    bytesSent_ += data.bytes().size() - partition.getShard(data, rank_, size_).bytes().size();
    counts_.clear();
    offsets_.clear();
    size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const size_t count = partition.getShard(data, rank, size_).count;
      counts_.push_back(toMpiCount(count));
      offsets_.push_back(toMpiCount(std::exchange(offset, offset + count)));
    }
  }

  int rank_;
  int size_;
  Device& device_;
  MPI_Op customOperation_;
  Watchdog watchdog_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::vector<int> counts_;
  std::vector<int> offsets_;
  uint64_t bytesSent_ = 0;
};

// An MPI error terminates the process, which is MPI's default.
class OpenMpi final : public Mpi {
 public:
  OpenMpi() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Op_create(applyCustomReduction, /*commute=*/1, &customOperation_);
  }

  ~OpenMpi() override { MPI_Finalize(); }

  int rank() const override { return rank_; }

  std::string broadcast(std::string text) override {
    int size = toMpiCount(text.size());
    MPI_Bcast(&size, 1, MPI_INT, 0, MPI_COMM_WORLD);
    text.resize(static_cast<size_t>(size));
    MPI_Bcast(text.data(), size, MPI_CHAR, 0, MPI_COMM_WORLD);
    return text;
  }

  std::unique_ptr<Backend> connect(const RendezvousContext& context) override {
    return std::make_unique<MpiBackend>(context, rank_, customOperation_);
  }

 private:
  int rank_ = 0;
  MPI_Op customOperation_ = MPI_OP_NULL;
};

}  // namespace
}  // namespace lockstep

lockstep::Mpi* lockstepOpenMpi() {
  return new lockstep::OpenMpi;
}
