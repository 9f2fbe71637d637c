#include "collective/shm/shm_group.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "base/spin.h"

namespace lockstep {

// Flags that a sleeping rank waits for use sequentially consistent ordering. A rank sets its
// `waitState` and then checks the flag, and its peer sets the flag and then checks `waitState`. So
// at least one of them sees the other's write, and no wake-up is lost.

ShmGroup::ShmGroup(const RendezvousContext& context)
    : rank_(context.rank),
      size_(context.size),
      stallTimeout_(context.options.stallTimeout),
      nextMigrationTime_(context.size <= getUsableCoreCount() ? TimePoint() : TimePoint::max()),
      mesh_(context),
      localSegment_(sizeof(Segment) + sizeof(Pipe) * static_cast<size_t>(context.size)),
      segments_(mapAll(localSegment_, context.options.connectTimeout)) {
  onStop_.emplace(context.options.stop, [this] { mesh_.shutdown(); });
}

std::vector<std::byte*> ShmGroup::mapAll(const SharedMemory& local, Duration timeout) {
  std::vector<std::byte*> addresses;
  for (const FileDescriptor& remote :
       mesh_.exchangeDescriptors(local.descriptor(), Clock::now() + timeout)) {
    const Mapping& mapping =
        remote ? peerMappings_.emplace_back(Mapping::fromFile(remote, /*writable=*/true))
               : local.mapping();
    if (mapping.bytes().size() != local.mapping().bytes().size()) {
      throw InputError("rank {} registered {} bytes of shared memory; expected {}",
                       addresses.size(), mapping.bytes().size(), local.mapping().bytes().size());
    }
    addresses.push_back(mapping.bytes().data());
  }
  return addresses;
}

template <typename Ready>
void ShmGroup::waitUntil(int peer, int otherPeer, const Ready& ready) {
  constexpr int kBusyPollCount = 64;
  if (spinUntil(kBusyPollCount, ready)) return;
  const TimePoint deadline = Clock::now() + stallTimeout_;
  getSegment(rank_).waitState = {1, static_cast<uint16_t>(peer), static_cast<uint16_t>(otherPeer)};
  while (!ready()) mesh_.sleep(peer, otherPeer, deadline);
  getSegment(rank_).waitState = WaitState{};
}

void ShmGroup::wakeIfWaiting(int peer) {
  const WaitState state = getSegment(peer).waitState;
  if (state.isAsleep != 0 &&
      (std::cmp_equal(state.peer, rank_) || std::cmp_equal(state.otherPeer, rank_))) {
    mesh_.wake(peer);
  }
}

void ShmGroup::wakeWaiters() {
  for (int distance = 1; distance < size_; ++distance) {
    wakeIfWaiting(getRingNeighbor(rank_, distance, size_));
  }
}

// Linux tends to wake a thread on its waker's core, and is slow to migrate either of two threads
// that then alternate there, even if another core is idle. So a rank that shares a core with a peer
// migrates itself, at most once every 5 ms.
void ShmGroup::migrateOffSharedCore() {
  const TimePoint now = Clock::now();
  if (now < nextMigrationTime_) return;
  nextMigrationTime_ = now + 5ms;
  migrateToAnotherCore();
}

void ShmGroup::barrier(uint64_t opTag) {
  SendBuffer& local = getRoundBuffer(rank_, ++round_);
  local.opTag = opTag;
  local.core = sched_getcpu();
  local.round = round_;
  wakeWaiters();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const SendBuffer& remote = getRoundBuffer(peer, round_);
    waitUntil(peer, peer, [&] { return remote.round == round_; });
    if (peer < rank_ && remote.core == local.core && remote.core == sched_getcpu())
      migrateOffSharedCore();
    if (remote.opTag != opTag) {
      throw InputError("ranks {} and {} called different collectives, or passed different sizes",
                       rank_, peer);
    }
  }
}

void ShmGroup::sendRecv(Transfer outgoing, Transfer incoming) {
  const size_t outgoingBytes = outgoing.bytes.size();
  const size_t incomingBytes = incoming.bytes.size();
  Pipe& sending = getPipe(rank_, outgoing.peer);
  const Pipe& sendAcks = getPipe(outgoing.peer, rank_);
  const Pipe& receiving = getPipe(incoming.peer, rank_);
  Pipe& receiveAcks = getPipe(rank_, incoming.peer);
  const auto canSend = [&] {
    return !outgoing.bytes.empty() && sending.slotsSent - sendAcks.slotsReceived < kPipeSlots;
  };
  const auto canReceive = [&] {
    return !incoming.bytes.empty() && receiving.slotsSent > receiveAcks.slotsReceived;
  };

  while (!outgoing.bytes.empty() || !incoming.bytes.empty()) {
    waitUntil(incoming.bytes.empty() ? outgoing.peer : incoming.peer,
              outgoing.bytes.empty() ? incoming.peer : outgoing.peer,
              [&] { return canSend() || canReceive(); });
    if (canSend()) {
      Pipe::Slot& slot = sending.slots[sending.slotsSent % kPipeSlots];
      const size_t count = std::min(outgoing.bytes.size(), kPipeSlotBytes);
      slot.messageBytes = outgoingBytes;
      std::copy_n(outgoing.bytes.begin(), count, slot.data.begin());
      outgoing.bytes = outgoing.bytes.subspan(count);
      ++sending.slotsSent;
      wakeIfWaiting(outgoing.peer);
    }
    if (canReceive()) {
      const Pipe::Slot& slot = receiving.slots[receiveAcks.slotsReceived % kPipeSlots];
      if (slot.messageBytes != incomingBytes) {
        throw InputError("rank {} sent {} bytes where rank {} expected {}", incoming.peer,
                         slot.messageBytes, rank_, incomingBytes);
      }
      const size_t count = std::min(incoming.bytes.size(), kPipeSlotBytes);
      std::copy_n(slot.data.begin(), count, incoming.bytes.begin());
      incoming.bytes = incoming.bytes.subspan(count);
      ++receiveAcks.slotsReceived;
      wakeIfWaiting(incoming.peer);
    }
  }
}

void ShmGroup::releaseViews() {
  getSegment(rank_).releaseCount = ++releaseCount_;
  wakeWaiters();
}

void ShmGroup::waitForPeerRelease() {
  for (int peer = 0; peer < size_; ++peer) {
    waitUntil(peer, peer, [&] { return getSegment(peer).releaseCount >= releaseCount_; });
  }
}

}  // namespace lockstep
