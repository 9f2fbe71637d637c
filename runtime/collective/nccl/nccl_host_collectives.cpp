// NcclBackend's blocking collectives on host memory, for control messages and for gradients that
// are compressed on the CPU. Each chunk is copied to the device, passed to NCCL, and copied back.
// An AbortGuard detects a result that is undefined because a rank aborted.

#include <algorithm>

#include "collective/nccl/nccl_backend.h"

namespace lockstep {
namespace {

// NCCL's max and min drop NaN, so the host computes them after an all-gather.
bool canReduceOnDevice(DType type, Reduction reduction) {
  return (reduction == Reduction::Sum || reduction == Reduction::Average) && canNcclSum(type);
}

void copyPrefix(TypedSpan source, TypedSpan destination) {
  std::copy_n(source.data, std::min(source.bytes().size(), destination.bytes().size()),
              destination.data);
}

}  // namespace

TypedSpan NcclBackend::getHostStagingSpan(size_t count, DType type) const {
  return {hostStaging_.data(), count, type};
}

TypedSpan NcclBackend::getDeviceStagingSpan(TypedSpan staged) const {
  return {deviceStaging_.data() + (staged.data - hostStaging_.data()), staged.count, staged.type};
}

void NcclBackend::waitAndCheckGuard(int guardRank, int peer) {
  device_.enqueueCopyToHost(Stream::Comm, &guards_[static_cast<size_t>(guardRank)].isCorrupt,
                            asWritableBytes(isGuardCorrupt_[0]));
  event_->record(Stream::Comm);
  waitForEvent(*event_, peer);
  if (isGuardCorrupt_[0] != 0) throw PeerLost("a peer aborted an NCCL operation");
}

void NcclBackend::runOnDevice(TypedSpan staged,
                              const std::function<void(Transport&, TypedSpan)>& collective) {
  const TypedSpan onDevice = getDeviceStagingSpan(staged);
  device_.streamWait(Stream::Compute, Stream::Comm);  // Wait for any step in flight.
  device_.enqueueCopyToDevice(Stream::Comm, staged.bytes(), onDevice.data);
  callTransport([&](Transport& transport) { collective(transport, onDevice); });
  enqueueAbortCheck();
  device_.enqueueCopyToHost(Stream::Comm, onDevice.data, staged.bytes());
  waitAndCheckGuard(rank_, PeerLost::kNoRank);
}

void NcclBackend::barrier() {
  enqueueAbortCheck();
  waitAndCheckGuard(rank_, PeerLost::kNoRank);
}

void NcclBackend::allReduce(TypedSpan data, Reduction reduction) {
  if (canReduceOnDevice(data.type, reduction)) {
    bytesSent_ += getAllReduceBytes(data.bytes().size(), size_);
    return forEachChunk(data, kStagingBytes, [&](TypedSpan chunk) {
      const TypedSpan staged = getHostStagingSpan(chunk.count, data.type);
      copyPrefix(chunk, staged);
      runOnDevice(staged, [](Transport& transport, TypedSpan onDevice) {
        transport.allReduce(onDevice, onDevice.data);
      });
      device_.reduce(reduction, size_, {&staged, 1}, {&chunk, 1});
    });
  }
  const auto rankCount = static_cast<size_t>(size_);
  bytesSent_ += data.bytes().size() * (rankCount - 1);
  forEachChunk(data, kStagingBytes / rankCount, [&](TypedSpan chunk) {
    const TypedSpan staged = getHostStagingSpan(rankCount * chunk.count, data.type);
    const std::vector<TypedSpan> operands = getShards(staged);
    copyPrefix(chunk, operands[rank_]);
    runOnDevice(staged, [this](Transport& transport, TypedSpan onDevice) {
      transport.allGather(getShards(onDevice));
    });
    device_.reduce(reduction, size_, operands, {&chunk, 1});
  });
}

void NcclBackend::broadcast(Bytes data, int root) {
  if (rank_ == root) bytesSent_ += data.size();
  forEachChunk(asTypedSpan(data), kStagingBytes, [&](TypedSpan chunk) {
    const TypedSpan staged = getHostStagingSpan(chunk.count, chunk.type);
    if (rank_ == root) copyPrefix(chunk, staged);
    runOnDevice(staged, [&](Transport& transport, TypedSpan onDevice) {
      transport.broadcast(onDevice.bytes(), root);
    });
    if (rank_ != root) copyPrefix(staged, chunk);
  });
}

// allGather and reduceScatter pad each rank's chunk to the length of the last rank's chunk, which
// is the longest.
void NcclBackend::allGather(TypedSpan data) {
  bytesSent_ += data.bytes().size() - getEvenShard(data, rank_, size_).bytes().size();
  forEachShardChunk(data, {}, size_, kStagingBytes / size_, [&](const auto& getChunk) {
    const TypedSpan staged = getHostStagingSpan(size_ * getChunk(size_ - 1).count, data.type);
    const std::vector<TypedSpan> shards = getShards(staged);
    copyPrefix(getChunk(rank_), shards[rank_]);
    runOnDevice(staged, [this](Transport& transport, TypedSpan onDevice) {
      transport.allGather(getShards(onDevice));
    });
    for (int rank = 0; rank < size_; ++rank) copyPrefix(shards[rank], getChunk(rank));
  });
}

void NcclBackend::reduceScatter(TypedSpan data, Reduction reduction, Partition partition) {
  if (!canReduceOnDevice(data.type, reduction) || !partition.isFullBuffer(data)) {
    return allReduce(data, reduction);
  }
  bytesSent_ += data.bytes().size() - getEvenShard(data, rank_, size_).bytes().size();
  forEachShardChunk(data, {}, size_, kStagingBytes / size_, [&](const auto& getChunk) {
    const TypedSpan staged = getHostStagingSpan(size_ * getChunk(size_ - 1).count, data.type);
    const std::vector<TypedSpan> shards = getShards(staged);
    for (int rank = 0; rank < size_; ++rank) copyPrefix(getChunk(rank), shards[rank]);
    runOnDevice(staged, [this](Transport& transport, TypedSpan onDevice) {
      transport.reduceScatter(getShards(onDevice));
    });
    const TypedSpan localChunk = getChunk(rank_);
    const TypedSpan sum = shards[rank_][{0, localChunk.count}];
    device_.reduce(reduction, size_, {&sum, 1}, {&localChunk, 1});
  });
}

void NcclBackend::sendRecv(Transfer outgoing, Transfer incoming) {
  bytesSent_ += outgoing.bytes.size();
  while (!outgoing.bytes.empty() || !incoming.bytes.empty()) {
    sendRecvChunk(takeChunk(outgoing, kStagingBytes / 2), takeChunk(incoming, kStagingBytes / 2));
  }
}

void NcclBackend::sendRecvChunk(Transfer outgoing, Transfer incoming) {
  const bool isSending = !outgoing.bytes.empty();
  const bool isReceiving = !incoming.bytes.empty();
  const TypedSpan sent = asTypedSpan(hostStaging_.span().first(outgoing.bytes.size()));
  const TypedSpan received =
      asTypedSpan(hostStaging_.span().subspan(kStagingBytes / 2, incoming.bytes.size()));
  AbortGuard* sendGuard = &guards_[static_cast<size_t>(outgoing.peer)];
  AbortGuard* receiveGuard = &guards_[static_cast<size_t>(incoming.peer)];
  const auto enqueueTransfers = [&](Bytes sendBuffer, Bytes receiveBuffer) {
    callTransport([&](Transport& transport) {
      transport.sendRecv(std::array{Transfer{sendBuffer, outgoing.peer}},
                         std::array{Transfer{receiveBuffer, incoming.peer}});
    });
  };

  copyPrefix(asTypedSpan(outgoing.bytes), sent);
  device_.streamWait(Stream::Compute, Stream::Comm);
  device_.enqueueCopyToDevice(Stream::Comm, sent.bytes(), getDeviceStagingSpan(sent).data);
  enqueueTransfers(getDeviceStagingSpan(sent).bytes(), getDeviceStagingSpan(received).bytes());
  if (isSending) device_.writeToken(sendGuard, isAborted_.data());
  enqueueTransfers(isSending ? asWritableBytes(sendGuard->outgoing) : Bytes(),
                   isReceiving ? asWritableBytes(receiveGuard->incoming) : Bytes());
  if (isReceiving) device_.checkToken(receiveGuard, 1);
  device_.enqueueCopyToHost(Stream::Comm, getDeviceStagingSpan(received).data, received.bytes());
  const int peer = isReceiving ? incoming.peer : outgoing.peer;
  waitAndCheckGuard(peer, peer);
  // A rank that only receives does not call writeToken(), so its AbortGuard misses a local abort.
  // Check for one here.
  throwIfFailed();
  copyPrefix(received, asTypedSpan(incoming.bytes));
}

}  // namespace lockstep
