#include <unistd.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "base/error.h"
#include "base/machine.h"
#include "base/process.h"
#include "collective/communicator.h"
#include "collective/work_queue.h"
#include "fake_gpu/directory_store.h"
#include "fake_gpu/fake_accelerator.h"
#include "protocol/messages.h"

namespace lockstep {
namespace {

// Runs the collectives with Gloo, on host copies of the buffers and on a dedicated thread. The
// transport shares ownership of this state with the work queued in a stream, which may outlive it.
struct GlooWorker {
  std::stop_source abort;
  std::optional<DirectoryStore> store;
  std::optional<Communicator> comm;
  WorkQueue thread;
  // Simulates an NCCL abort after which the streams stay blocked.
  bool hangsAfterAbort = !getEnvOr("LOCKSTEP_FAKE_GPU_HANG_AFTER_ABORT", "").empty();
};

using HostBuffers = std::vector<std::vector<std::byte>>;

// Transfers the messages with one exchange for each ring distance. `inputs` has the data of
// `sends`.
HostBuffers runSendRecv(Communicator& comm, const std::vector<Transfer>& sends,
                        const std::vector<Transfer>& receives, const HostBuffers& inputs) {
  HostBuffers outputs(receives.size());
  for (int distance = 1; distance < comm.size(); ++distance) {
    const int to = getRingNeighbor(comm.rank(), distance, comm.size());
    const int from = getRingNeighbor(comm.rank(), -distance, comm.size());
    std::vector<std::byte> outgoing;
    std::vector<std::byte> incoming;
    for (size_t i = 0; i < sends.size(); ++i) {
      if (sends[i].peer == to) outgoing.append_range(inputs[i]);
    }
    for (const Transfer& receive : receives) {
      if (receive.peer == from) incoming.resize(incoming.size() + receive.bytes.size());
    }
    comm.exchange(asTypedSpan(outgoing), to, asTypedSpan(incoming), from);
    Transfer remaining{incoming};
    for (size_t i = 0; i < receives.size(); ++i) {
      if (receives[i].peer != from) continue;
      outputs[i].assign_range(takeChunk(remaining, receives[i].bytes.size()).bytes);
    }
  }
  return outputs;
}

class FakeTransport final : public Transport {
 public:
  FakeTransport(DeferredStreams& streams, Device& host) : streams_(streams), host_(host) {}

  ~FakeTransport() override {
    abort();
    waitForAbort();
    std::error_code ignored;
    if (!storeDirectory_.empty()) std::filesystem::remove_all(storeDirectory_, ignored);
  }

  std::string createUniqueId() override {
    storeDirectory_ =
        std::filesystem::temp_directory_path() / ("lockstep-fake-nccl-" + generateRandomToken());
    makeDirectory(storeDirectory_);
    return storeDirectory_;
  }

  void initialize(const std::string& uniqueId, int rank, int size) override {
    rank_ = rank;
    const CommunicatorOptions options{.backend = BackendKind::Gloo,
                                      .address = getEnvOr(kAddressEnvVar, "127.0.0.1"),
                                      .connectTimeout = 1h,
                                      .stallTimeout = 1h,
                                      .linkTimeout = 1h,
                                      .stop = worker_->abort.get_token()};
    worker_->thread.push(std::packaged_task<void()>([=, &worker = *worker_, &cpu = host_] {
      worker.comm.emplace(worker.store.emplace(uniqueId), rank, size, cpu, options);
    }));
  }

  void allReduce(TypedSpan input, std::byte* result) override {
    ensure(getElementSize(input.type) != 2, "allReduce gets no 16-bit dtype");
    enqueue({input.bytes()}, {{result, input.bytes().size()}},
            [input](Communicator& comm, HostBuffers& buffers) {
              comm.allReduce({buffers.front().data(), input.count, input.type});
            });
  }

  void reduceScatter(std::span<const TypedSpan> shards) override {
    const DType type = shards.front().type;
    enqueue(listConsecutiveShards(shards), {shards[rank_].bytes()},
            [type](Communicator& comm, HostBuffers& buffers) {
              for (std::vector<std::byte>& shard : buffers) {
                comm.allReduce({shard.data(), shard.size() / getElementSize(type), type});
              }
              std::swap(buffers.front(), buffers[comm.rank()]);
            });
  }

  void allGather(std::span<const TypedSpan> shards) override {
    const std::vector<Bytes> ranges = listConsecutiveShards(shards);
    enqueue(ranges, ranges, [](Communicator& comm, HostBuffers& buffers) {
      for (int root = 0; root < comm.size(); ++root) {
        comm.broadcast(asTypedSpan(buffers[root]), root);
      }
    });
  }

  void broadcast(Bytes data, int root) override {
    enqueue({data}, {data}, [root](Communicator& comm, HostBuffers& buffers) {
      comm.broadcast(asTypedSpan(buffers.front()), root);
    });
  }

  void sendRecv(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    const auto listBytes = [](std::span<const Transfer> transfers) {
      return std::vector(std::from_range, transfers | std::views::transform(&Transfer::bytes));
    };
    enqueue(listBytes(sends), listBytes(receives),
            [sendList = std::vector(std::from_range, sends),
             receiveList = std::vector(std::from_range, receives)](Communicator& comm,
                                                                   HostBuffers& buffers) {
              buffers = runSendRecv(comm, sendList, receiveList, buffers);
            });
  }

  bool pollReady() override {
    if (worker_->abort.stop_requested()) throw PeerLost("the communicator was aborted");
    if (!error_.empty()) throw BackendFailed(error_);
    return ++pollCount_ % 2 == 0;  // Every other poll simulates ncclInProgress.
  }

  void abort() override { worker_->abort.request_stop(); }
  void waitForAbort() override { worker_->thread.drain(); }

 private:
  // The buffers hold copies of the inputs on entry, and the outputs on return.
  using HostOperation = std::function<void(Communicator&, HostBuffers&)>;

  struct Execution {
    HostBuffers buffers;
    std::shared_future<void> finished;
  };

  static std::vector<Bytes> listConsecutiveShards(std::span<const TypedSpan> shards) {
    std::vector<Bytes> ranges;
    for (const TypedSpan shard : shards) {
      ensure(ranges.empty() || std::to_address(ranges.back().end()) == shard.data,
             "the shards are contiguous in memory");
      ranges.push_back(shard.bytes());
    }
    return ranges;
  }

  // Returns whether the stream may continue.
  static bool tryToFinish(GlooWorker& worker, Execution& execution,
                          const std::vector<Bytes>& outputs) {
    if (execution.finished.wait_for(200us) != std::future_status::ready) return false;
    try {
      execution.finished.get();
      for (size_t i = 0; i < outputs.size(); ++i) {
        std::ranges::copy(execution.buffers[i], outputs[i].begin());
      }
      return true;
    } catch (const std::exception&) {
      // 0x3C3C3C3C is about 0.011 as a float, so a non-finite check cannot detect the garbage.
      for (const Bytes output : outputs) std::ranges::fill(output, std::byte{0x3C});
      // Until the abort, the PID's parity selects between completing and blocking the stream.
      return !worker.hangsAfterAbort && (worker.abort.stop_requested() || getpid() % 2 == 0);
    }
  }

  void enqueue(const std::vector<Bytes>& inputs, const std::vector<Bytes>& outputs,
               const HostOperation& operation) {
    pollReady();
    for (const std::vector<Bytes>& ranges : {inputs, outputs}) {
      for (const Bytes range : ranges) {
        ensure(range.empty() || streams_.isOnDevice(range.data()),
               "an NCCL buffer must be in device memory");
      }
    }
    streams_.enqueueWorkFactory(Stream::Comm, [=, worker = worker_] {
      return [=, execution = std::make_shared<Execution>()] {
        if (!execution->finished.valid()) {
          for (const Bytes input : inputs) execution->buffers.emplace_back(std::from_range, input);
          execution->finished = worker->thread.push(std::packaged_task<void()>(
              [operation, &comm = worker->comm, &buffers = execution->buffers] {
                if (!comm) throw PeerLost("the communicator failed to initialize");
                operation(*comm, buffers);
              }));
        }
        return tryToFinish(*worker, *execution, outputs);
      };
    });
  }

  DeferredStreams& streams_;
  Device& host_;
  int rank_ = 0;
  std::string error_ = getEnvOr("LOCKSTEP_FAKE_GPU_NCCL_ERROR", "");
  std::atomic<unsigned> pollCount_ = 0;
  Path storeDirectory_;  // Set on the rank that created the unique ID.
  std::shared_ptr<GlooWorker> worker_ = std::make_shared<GlooWorker>();
};

}  // namespace

std::unique_ptr<Transport> makeFakeTransport(DeferredStreams& streams, Device& host) {
  return std::make_unique<FakeTransport>(streams, host);
}

}  // namespace lockstep
