#include "collective/nccl/nccl_backend.h"

#include <cstdlib>

#include "base/log.h"
#include "base/spin.h"

namespace lockstep {

NcclBackend::NcclBackend(const RendezvousContext& context, std::stop_source stopOnFailure)
    : rank_(context.rank),
      size_(context.size),
      stallTimeout_(context.options.stallTimeout),
      stopOnFailure_(std::move(stopOnFailure)),
      device_(*context.device.accelerator()),
      livenessConnections_(context),
      hostStaging_(device_, kStagingBytes),
      deviceStaging_(device_, kStagingBytes),
      guards_(device_, static_cast<size_t>(size_)),
      isAborted_(device_, 1),
      isGuardCorrupt_(device_, 1),
      event_(device_.makeEvent()),
      transport_(device_.makeTransport()) {
  const std::string key = context.keyPrefix + "nccl";
  if (rank_ == 0) context.store.set(key, transport_->createUniqueId());
  const TimePoint deadline = Clock::now() + context.options.connectTimeout;
  // NCCL initializes asynchronously, which can take seconds. The first operation waits for it.
  transport_->initialize(context.store.get(key, deadline, context.options.stop), rank_, size_);
  watchdog_ = std::jthread([this](const std::stop_token& stop) { runWatchdog(stop); });
}

NcclBackend::~NcclBackend() {
  watchdog_ = {};
  // Wait for the peers before aborting NCCL: a peer may still need this rank for an operation that
  // has already completed here.
  if (!hasFailed_ && std::uncaught_exceptions() == 0) {
    livenessConnections_.closeGracefully(1s);
    parent_ = nullptr;
  }
  abortAndWait();
}

void NcclBackend::abortAndWait() {
  fail(std::make_exception_ptr(PeerLost("the communicator was aborted")));
  const TimePoint startTime = Clock::now();
  for (const Stream stream : {Stream::Comm, Stream::Compute}) {
    event_->record(stream);
    sleepPollUntil([&] {
      exitIfAbortTimedOut(startTime);
      return event_->query();
    });
  }
  transport_->waitForAbort();
}

// After an abort NCCL's proxy thread is gone, but queued CUDA graphs still post operations to its
// pool of 2,048 entries. If they exhaust it, ncclLocalOpAppend (proxy.cc in NCCL 2.28) spins
// forever inside a CUDA host function. The CUDA context is then unusable, so the process exits.
void NcclBackend::exitIfAbortTimedOut(TimePoint waitStartTime) const {
  const Duration timeout = std::max<Duration>(stallTimeout_, 10s);
  if (Clock::now() - waitStartTime < timeout) return;
  logLine(
      "lockstep-worker: the GPU's streams are still blocked {:g} s after an NCCL abort; exiting",
      toSeconds(timeout));
  std::_Exit(EXIT_FAILURE);
}

void NcclBackend::runWithAbortTimeout(const std::function<void()>& deviceCalls) {
  ++timedCallDepth_;
  const std::unique_ptr<std::atomic<int>, decltype([](std::atomic<int>* depth) { --*depth; })>
      decrementOnExit(&timedCallDepth_);
  deviceCalls();
}

void NcclBackend::runWatchdog(const std::stop_token& stop) {
  constexpr Duration kPollInterval = 5ms;
  try {
    while (!stop.stop_requested()) {
      livenessConnections_.pollForDisconnect(kPollInterval);
      transport_->pollReady();
    }
  } catch (...) {
    fail(std::current_exception());
  }
  for (TimePoint lastIdleTime = Clock::now(); !stop.stop_requested();) {
    if (timedCallDepth_ == 0) lastIdleTime = Clock::now();
    exitIfAbortTimedOut(lastIdleTime);
    std::this_thread::sleep_for(kPollInterval);
  }
}

// Aborting NCCL unblocks the streams, and with them any thread that is blocked in a CUDA call.
void NcclBackend::fail(const std::exception_ptr& cause) {
  std::call_once(failOnce_, [&] {
    failure_ = cause;
    hasFailed_ = true;
    // Set the parent's isAborted_ and then this backend's before aborting NCCL. Otherwise an
    // AbortGuard could report the undefined result of an aborted operation as valid.
    if (NcclBackend* parent = parent_; parent != nullptr && hasEnqueued_) {
      try {
        std::rethrow_exception(cause);
      } catch (const PeerLost& loss) {
        // Omit unresponsiveRank, because the parent numbers its ranks differently.
        const bool namesRank = loss.unresponsiveRank() != PeerLost::kNoRank;
        parent->fail(namesRank ? std::make_exception_ptr(PeerLost(loss.what())) : cause);
      } catch (...) {
        parent->fail(cause);
      }
    }
    std::atomic_ref(isAborted_[0]).store(1);
    livenessConnections_.shutdown();
    transport_->abort();
    stopOnFailure_.request_stop();  // Child communicators share the streams, so they abort too.
  });
}

void NcclBackend::throwIfFailed() {
  if (hasFailed_) std::rethrow_exception(failure_);
}

void NcclBackend::waitUntil(int peer, const std::function<bool()>& isDone) {
  const TimePoint deadline = Clock::now() + stallTimeout_;
  sleepPollUntil([&] {
    throwIfFailed();
    if (isDone()) return true;
    if (Clock::now() <= deadline) return false;
    const double seconds = toSeconds(stallTimeout_);
    if (peer == PeerLost::kNoRank) {
      throw BackendFailed(fmt::format("NCCL made no progress for {:g} s", seconds));
    }
    throw PeerLost(fmt::format("rank {} did not respond within {:g} s", peer, seconds), peer);
  });
}

void NcclBackend::waitForEvent(Event& event, int peer) {
  waitUntil(peer, [&] { return event.query(); });
}

void NcclBackend::callTransport(const std::function<void(Transport&)>& call) {
  const auto isReady = [this] { return transport_->pollReady(); };
  try {
    waitUntil(PeerLost::kNoRank, isReady);
    call(*transport_);
    waitUntil(PeerLost::kNoRank, isReady);
  } catch (const PeerLost&) {
    throwIfFailed();  // The transport reports only that it was aborted, and not the cause.
    throw;
  }
}

void NcclBackend::enqueue(const std::function<void(Transport&)>& call) {
  hasEnqueued_ = true;
  callTransport(call);
}

std::vector<TypedSpan> NcclBackend::getShards(TypedSpan data, Partition partition) const {
  std::vector<TypedSpan> shards;
  shards.reserve(static_cast<size_t>(size_));
  for (int rank = 0; rank < size_; ++rank) shards.push_back(partition.getShard(data, rank, size_));
  return shards;
}

void NcclBackend::enqueueAbortCheck() {
  AbortGuard* guard = &guards_[static_cast<size_t>(rank_)];
  const std::span outgoing(&guard->outgoing, 1);
  const std::span incoming(&guard->incoming, 1);
  device_.streamWait(Stream::Compute, Stream::Comm);
  device_.writeToken(guard, isAborted_.data());
  callTransport(
      [&](Transport& transport) { transport.allReduce(outgoing, TypedSpan(incoming).data); });
  device_.checkToken(guard, size_);
}

}  // namespace lockstep
