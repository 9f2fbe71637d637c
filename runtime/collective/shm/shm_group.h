#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "collective/shm/local_mesh.h"

namespace lockstep {

// The shared memory and the synchronization of the ranks on one host.
//
// Collectives run in rounds. A rank fills its send buffer and calls barrier(). It may then access
// its peers' send buffers until its next barrier(). Send buffers are double-buffered, so a rank can
// fill the next one without a second barrier.
class ShmGroup {
 public:
  static constexpr size_t kSendBufferBytes = size_t{128} << 10;

  explicit ShmGroup(const RendezvousContext& context);

  std::byte* getNextSendBuffer() { return getRoundBuffer(rank_, round_ + 1).data.data(); }
  // Waits for all ranks. `opTag` is a hash of the collective's type and arguments. Throws an
  // InputError if a peer passed a different one.
  void barrier(uint64_t opTag);
  std::byte* getSendBuffer(int rank) { return getRoundBuffer(rank, round_).data.data(); }
  // Returns this rank's buffer of the previous round, including what peers wrote to it.
  std::byte* getPreviousSendBuffer() { return getRoundBuffer(rank_, round_ - 1).data.data(); }

  // Transfers point-to-point messages, independently of the rounds.
  void sendRecv(Transfer outgoing, Transfer incoming);

  // Maps every rank's memory, and returns the addresses by rank.
  std::vector<std::byte*> mapAll(const SharedMemory& local) { return mapAll(local, stallTimeout_); }

  // See the Communicator methods of the same names.
  void releaseViews();
  void waitForPeerRelease();

 private:
  // The alignment is two cache lines, because processors prefetch lines in pairs.
  static constexpr size_t kFalseSharingBytes = 2 * kCacheLineBytes;
  static constexpr size_t kPipeSlots = 4;
  static constexpr size_t kPipeSlotBytes = size_t{64} << 10;

  struct SendBuffer {
    alignas(kFalseSharingBytes) std::atomic<uint64_t> round;
    uint64_t opTag;
    int core;  // The CPU core on which the rank entered the barrier.
    alignas(kCacheLineBytes) std::array<std::byte, kSendBufferBytes> data;
  };

  // Only `peer` and `otherPeer` wake a sleeping rank. The rank does not read its other sockets, so
  // wake-ups from other peers would fill the socket buffers.
  struct WaitState {
    uint32_t isAsleep;
    uint16_t peer;
    uint16_t otherPeer;
  };

  struct Segment {
    alignas(kFalseSharingBytes) std::atomic<WaitState> waitState;
    alignas(kFalseSharingBytes) std::atomic<uint64_t> releaseCount;
    std::array<SendBuffer, 2> sendBuffers;
  };

  // A Segment is followed by one Pipe for each peer. An unused Pipe takes no physical memory.
  // `slots` is a ring buffer of messages to that peer, and `slotsReceived` counts the slots that
  // the Segment's rank has read from the peer's Pipe.
  struct Pipe {
    struct Slot {
      size_t messageBytes;
      alignas(kCacheLineBytes) std::array<std::byte, kPipeSlotBytes> data;
    };
    alignas(kFalseSharingBytes) std::atomic<uint64_t> slotsSent;
    alignas(kFalseSharingBytes) std::atomic<uint64_t> slotsReceived;
    std::array<Slot, kPipeSlots> slots;
  };

  Segment& getSegment(int rank) { return *reinterpret_cast<Segment*>(segments_[rank]); }
  SendBuffer& getRoundBuffer(int rank, uint64_t round) {
    return getSegment(rank).sendBuffers[round % 2];
  }
  Pipe& getPipe(int rank, int peer) { return reinterpret_cast<Pipe*>(&getSegment(rank) + 1)[peer]; }

  std::vector<std::byte*> mapAll(const SharedMemory& local, Duration timeout);
  template <typename Ready>
  void waitUntil(int peer, int otherPeer, const Ready& ready);
  void wakeIfWaiting(int peer);
  void wakeWaiters();
  void migrateOffSharedCore();

  int rank_;
  int size_;
  Duration stallTimeout_;
  TimePoint nextMigrationTime_;
  LocalMesh mesh_;
  SharedMemory localSegment_;
  std::vector<Mapping> peerMappings_;
  std::vector<std::byte*> segments_;
  uint64_t round_ = 0;
  uint64_t releaseCount_ = 0;
  std::optional<std::stop_callback<std::function<void()>>> onStop_;
};

}  // namespace lockstep
