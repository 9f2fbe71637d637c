#include "collective/communicator.h"

#include <algorithm>

#include "base/error.h"
#include "base/spin.h"
#include "collective/gloo/gloo_backend.h"
#include "collective/host_staging.h"
#include "collective/mpi.h"
#include "collective/nccl/nccl_backend.h"
#include "collective/shm/shm_backend.h"
#include "collective/stream_profiler.h"
#include "collective/work_queue.h"

namespace lockstep {
namespace {

// Runs `action`. If it throws a PeerLost that names a rank of a split communicator, that rank is
// mapped through `originalRanks` to its rank in the root communicator.
template <typename Action>
auto runWithOriginalRanks(const std::vector<int>& originalRanks, const Action& action) try {
  return action();
} catch (const PeerLost& loss) {
  if (originalRanks.empty() || loss.unresponsiveRank() == PeerLost::kNoRank) throw;
  throw PeerLost(loss.what(), originalRanks[loss.unresponsiveRank()]);
}

// Increments `count`, unless it is null, for the lifetime of this object.
class ScopedIncrement {
 public:
  explicit ScopedIncrement(std::atomic<int>* count) : count_(count) {
    if (count_ != nullptr) ++*count_;
  }
  ScopedIncrement(const ScopedIncrement&) = delete;
  ScopedIncrement& operator=(const ScopedIncrement&) = delete;
  ~ScopedIncrement() {
    if (count_ != nullptr) --*count_;
  }

 private:
  std::atomic<int>* count_;
};

}  // namespace

Communicator::Communicator(Store& store, int rank, int size, Device& device,
                           CommunicatorOptions options, std::string keyPrefix)
    : store_(store),
      device_(device),
      rank_(rank),
      size_(size),
      options_(std::move(options)),
      keyPrefix_(std::move(keyPrefix)),
      forwardStop_(options_.stop, [this] { abort(); }) {
  ensure(rank >= 0 && rank < size, "0 <= rank < size");
  if (size == 1) return;
  CommunicatorOptions backendOptions = options_;
  backendOptions.stop = stop_.get_token();
  const RendezvousContext context{store, keyPrefix_, rank, size, device, backendOptions};
  if (backend() == BackendKind::Nccl) {
    ensure(device.accelerator() != nullptr, "the NCCL backend requires a GPU device");
    profiler_ = std::make_shared<StreamProfiler>(*device.accelerator(), options_.telemetry);
    auto nccl = std::make_unique<NcclBackend>(context, stop_);
    nccl_ = nccl.get();
    backend_ = std::move(nccl);
  } else if (backend() == BackendKind::Mpi) {
    backend_ = options_.mpi->connect(context);
  } else {
    backend_ = backend() == BackendKind::Gloo ? connectGloo(context) : connectShm(context);
  }
}

Communicator::~Communicator() {
  // During stack unwinding, abort the background operations instead of waiting for them.
  if (queue_ != nullptr && std::uncaught_exceptions() > 0) abort();
}

template <typename Action>
void Communicator::runChecked(const Action& action) {
  if (queue_ != nullptr) queue_->drain();
  if (failure_) std::rethrow_exception(failure_);
  try {
    runWithOriginalRanks(originalRanks_, [&] {
      if (stop_.stop_requested()) {
        if (backend_ != nullptr) backend_->throwIfFailed();  // Throws the root cause, if known.
        throw PeerLost("the communicator was aborted");
      }
      if (backend_ == nullptr) return;
      const ScopedIncrement activeCall(options_.activeCallCount);
      action(*backend_);
    });
  } catch (...) {
    failure_ = std::current_exception();
    abort();
    throw;
  }
}

template <typename Action>
void Communicator::runWithTelemetry(Operation operation, const Action& action) {
  runChecked([&](Backend& backend) {
    if (options_.telemetry == nullptr) return action(backend);
    const uint64_t bytesBefore = backend.bytesSent();
    const TimePoint startTime = Clock::now();
    action(backend);
    OperationCounters& counters = options_.telemetry->getCounters(options_.backend, operation);
    counters.durations.observe(Clock::now() - startTime);
    counters.bytesSent.add(backend.bytesSent() - bytesBefore);
  });
}

// NCCL always runs on Stream::Comm, so that all ranks execute collectives in the order of the
// calls.
void Communicator::enqueue(Operation operation, size_t bytesSent, Stream stream,
                           const std::function<void(Transport&)>& call) {
  runChecked([&](Backend& /*backend*/) {
    Accelerator& gpu = *device_.accelerator();
    gpu.streamWait(Stream::Compute, Stream::Comm);
    profiler_->measure({operation, bytesSent, /*blocksCompute=*/stream == Stream::Compute},
                       [&] { nccl_->enqueue(call); });
    if (stream == Stream::Compute) gpu.streamWait(Stream::Comm, Stream::Compute);
  });
}

HostStaging& Communicator::getHostStaging() {
  if (staging_ == nullptr) staging_ = std::make_unique<HostStaging>(*this, device_);
  return *staging_;
}

void Communicator::throwIfFailed() {
  runChecked([](Backend& backend) { backend.throwIfFailed(); });
}

void Communicator::checkPeer(int peer) const {
  ensure(peer >= 0 && peer < size_ && peer != rank_, "peer must be in [0, size) and not rank");
}

void Communicator::allReduce(TypedSpan data, Reduction reduction, OptionalStream stream) {
  if (!stream || data.count == 0) {
    runWithTelemetry(Operation::AllReduce, [&](Backend& backend) {
      if (data.count > 0) backend.allReduce(data, reduction);
    });
  } else if (isStreamOrdered() && reduction == Reduction::Sum && canNcclSum(data.type)) {
    enqueue(Operation::AllReduce, getAllReduceBytes(data.bytes().size(), size_), *stream,
            [&](Transport& transport) { transport.allReduce(data, data.data); });
  } else {
    runOnHost(data, *stream, [=, this](TypedSpan host) { allReduce(host, reduction); });
  }
}

void Communicator::broadcast(TypedSpan data, int root, OptionalStream stream) {
  if (root != rank_) checkPeer(root);
  if (!stream || data.count == 0) {
    runWithTelemetry(Operation::Broadcast, [&](Backend& backend) {
      if (data.count > 0) backend.broadcast(data.bytes(), root);
    });
  } else if (isStreamOrdered()) {
    enqueue(Operation::Broadcast, root == rank_ ? data.bytes().size() : 0, *stream,
            [&](Transport& transport) { transport.broadcast(data.bytes(), root); });
  } else {
    runOnHost(data, *stream, [=, this](TypedSpan host) { broadcast(host, root); });
  }
}

void Communicator::allGather(TypedSpan data, OptionalStream stream) {
  if (!stream || data.count == 0) {
    runWithTelemetry(Operation::AllGather, [&](Backend& backend) {
      if (data.count > 0) backend.allGather(data);
    });
  } else if (isStreamOrdered()) {
    const std::vector<TypedSpan> shards = nccl_->getShards(data);
    enqueue(Operation::AllGather, data.bytes().size() - shards[rank_].bytes().size(), *stream,
            [&](Transport& transport) { transport.allGather(shards); });
  } else {
    runOnHost(data, *stream, [this](TypedSpan host) { allGather(host); });
  }
}

void Communicator::reduceScatter(TypedSpan data, Reduction reduction, OptionalStream stream,
                                 Partition partition) {
  if (!stream || data.count == 0) {
    runWithTelemetry(Operation::ReduceScatter, [&](Backend& backend) {
      if (data.count > 0) backend.reduceScatter(data, reduction, partition);
    });
  } else if (isStreamOrdered() && reduction == Reduction::Sum && canNcclSum(data.type)) {
    const std::vector<TypedSpan> shards = nccl_->getShards(data, partition);
    enqueue(Operation::ReduceScatter, data.bytes().size() - shards[rank_].bytes().size(), *stream,
            [&](Transport& transport) { transport.reduceScatter(shards); });
  } else {
    runOnHost(data, *stream,
              [=, this](TypedSpan host) { reduceScatter(host, reduction, {}, partition); });
  }
}

void Communicator::barrier() {
  runWithTelemetry(Operation::Barrier, [](Backend& backend) { backend.barrier(); });
}

void Communicator::send(TypedSpan data, int to, OptionalStream stream) {
  exchange(data, to, {}, to, stream);
}

void Communicator::receive(TypedSpan data, int from, OptionalStream stream) {
  exchange({}, from, data, from, stream);
}

void Communicator::exchange(TypedSpan outgoing, int to, TypedSpan incoming, int from,
                            OptionalStream stream) {
  checkPeer(to);
  checkPeer(from);
  const Operation operation = outgoing.count > 0 ? Operation::Send : Operation::Receive;
  const Transfer sent{outgoing.bytes(), to};
  const Transfer received{incoming.bytes(), from};
  if (!stream || outgoing.count + incoming.count == 0) {
    runWithTelemetry(operation, [&](Backend& backend) { backend.sendRecv(sent, received); });
  } else if (isStreamOrdered()) {
    enqueue(operation, sent.bytes.size(), *stream,
            [&](Transport& transport) { transport.sendRecv({&sent, 1}, {&received, 1}); });
  } else {
    getHostStaging().run(outgoing, incoming, *stream, [=, this](TypedSpan input, TypedSpan output) {
      exchange(input, to, output, from);
    });
  }
}

void Communicator::batchSendRecv(std::span<const Transfer> sends,
                                 std::span<const Transfer> receives, Operation telemetryLabel) {
  ensure(isStreamOrdered(), "batchSendRecv requires the NCCL backend");
  size_t bytes = 0;
  for (const Transfer& transfer : sends) bytes += transfer.bytes.size();
  enqueue(telemetryLabel, bytes, Stream::Comm,
          [&](Transport& transport) { transport.sendRecv(sends, receives); });
}

void Communicator::runOnHost(TypedSpan data, Stream stream,
                             const std::function<void(TypedSpan)>& operation) {
  if (size_ == 1) return;
  // NcclBackend's host collectives make CUDA calls, which a background thread must not do, so on
  // NCCL the operation runs on the calling thread.
  getHostStaging().run(data, data, isStreamOrdered() ? Stream::Compute : stream,
                       [operation](TypedSpan host, TypedSpan /*output*/) { operation(host); });
}

void Communicator::waitForCommStream() {
  if (isStreamOrdered()) return profiler_->joinCommStream();
  if (staging_ != nullptr) staging_->wait();
}

void Communicator::waitForEvent(Event& event) {
  if (!isStreamOrdered()) return sleepPollUntil([&] { return event.query(); });
  runChecked([&](Backend& /*backend*/) { nccl_->waitForEvent(event); });
}

void Communicator::synchronize() {
  Accelerator* gpu = device_.accelerator();
  if (gpu == nullptr) return;
  const std::unique_ptr<Event> event = gpu->makeEvent();
  event->record(Stream::Compute);
  waitForEvent(*event);
}

void Communicator::enqueueAbortCheck() {
  if (!isStreamOrdered()) return;
  runChecked([&](Backend& /*backend*/) { nccl_->enqueueAbortCheck(); });
  profiler_->joinCommStream();
}

const uint32_t* Communicator::corruptFlag() const {
  return isStreamOrdered() ? nccl_->corruptFlag() : nullptr;
}

void Communicator::runWithAbortTimeout(const std::function<void()>& deviceCalls) {
  isStreamOrdered() ? nccl_->runWithAbortTimeout(deviceCalls) : deviceCalls();
}

void Communicator::abortAndWait() {
  abort();
  if (queue_ != nullptr) queue_->drain();
  if (isStreamOrdered()) nccl_->abortAndWait();
}

std::future<void> Communicator::runAsync(std::function<void(Communicator&)> operations) {
  if (queue_ == nullptr) queue_ = std::make_unique<WorkQueue>();
  return queue_->push(std::packaged_task<void()>(
      [this, operations = std::move(operations)] { operations(*this); }));
}

void Communicator::registerMemory(const SharedMemory& memory) {
  runChecked([&](Backend& backend) { backend.registerMemory(memory); });
}

bool Communicator::supportsZeroCopy() const {
  return backend_ == nullptr || backend_->supportsZeroCopy();
}

void Communicator::allReduceZeroCopy(TypedSpan data, std::vector<GradientSegment>& segments) {
  segments.clear();
  if (data.count == 0) return;
  runWithTelemetry(Operation::AllReduce,
                   [&](Backend& backend) { backend.allReduceZeroCopy(data, segments); });
  if (backend_ == nullptr) segments.push_back({.first = data});
}

void Communicator::releaseViews() {
  if (backend_ != nullptr) backend_->releaseViews();
}

void Communicator::waitForPeerRelease() {
  runChecked([](Backend& backend) { backend.waitForPeerRelease(); });
}

std::unique_ptr<Communicator> Communicator::split(int color, std::optional<BackendKind> backend) {
  std::vector<int32_t> colors(static_cast<size_t>(size_), color);
  allGather(std::span(colors));
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (colors[rank] != color) continue;
    ranks.push_back(originalRanks_.empty() ? rank : originalRanks_[rank]);
  }
  CommunicatorOptions options = options_;
  options.backend = backend.value_or(options.backend);
  options.stop = stop_.get_token();
  if (options.directPeers) options.directPeers->clear();
  auto child = runWithOriginalRanks(ranks, [&] {
    return std::make_unique<Communicator>(
        store_, std::count(colors.begin(), colors.begin() + rank_, color), std::ssize(ranks),
        device_, options, fmt::format("{}{}.{}/", keyPrefix_, splitCount_++, color));
  });
  child->originalRanks_ = std::move(ranks);
  if (isStreamOrdered() && child->isStreamOrdered()) {
    child->nccl_->setParent(*nccl_);
    child->profiler_ = profiler_;
  }
  return child;
}

}  // namespace lockstep
