#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "base/file_descriptor.h"
#include "collective/backend.h"

namespace lockstep {

// A Unix socket to each peer on this host. It carries no payload. It passes shared-memory file
// descriptors, wakes a sleeping peer, and closes when the peer dies or aborts.
class LocalMesh {
 public:
  // Connects to all peers. A peer must run as the same user, and must present the secret token that
  // this rank wrote to context.store.
  explicit LocalMesh(const RendezvousContext& context);

  // Sends `local` to every peer, and returns their descriptors by rank. This rank's entry is empty.
  std::vector<FileDescriptor> exchangeDescriptors(const FileDescriptor& local, TimePoint deadline);
  void wake(int peer) const;
  // Sleeps until `peer` or `otherPeer`, which may be equal, wakes this rank. Throws PeerLost if
  // either had disconnected before the call, or at the deadline.
  void sleep(int peer, int otherPeer, TimePoint deadline);
  // Closes all connections. Any thread may call it.
  void shutdown() const;

 private:
  struct Link {
    FileDescriptor socket;
    std::deque<FileDescriptor> received;
    bool isDisconnected = false;
  };

  void acceptPeers(const RendezvousContext& context, const FileDescriptor& listener,
                   const std::string& token, TimePoint deadline);
  static void receiveAll(Link& link);

  std::vector<Link> links_;
  std::stop_token stop_;
  Wakeup stopped_;
  std::stop_callback<std::function<void()>> onStop_;
};

}  // namespace lockstep
