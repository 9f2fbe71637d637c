#include "collective/shm/local_mesh.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/machine.h"

namespace lockstep {
namespace {

constexpr size_t kTokenDigits = 32;

// A rank's first message to a listener. Abstract socket names are public, but the token is secret.
struct Handshake {
  std::array<char, kTokenDigits> token;
  int32_t rank;
};

// A message of one byte, with control space for one file descriptor.
struct Packet {
  char byte = 0;
  iovec payload{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &payload,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

FileDescriptor openSocket() {
  return FileDescriptor(
      checkSyscall(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
}

bool isSameUser(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

FileDescriptor connectTo(int peer, const RendezvousContext& context, TimePoint deadline) {
  const std::string nameAndToken = context.getPublishedValue(peer, deadline);
  Handshake handshake{.rank = context.rank};
  nameAndToken.copy(handshake.token.data(), kTokenDigits, kTokenDigits);
  FileDescriptor socket = openSocket();
  if (callWithAbstractAddress(connect, socket, nameAndToken.substr(0, kTokenDigits)) < 0 ||
      !isSameUser(socket) || send(socket.get(), &handshake, sizeof handshake, MSG_NOSIGNAL) < 0) {
    throw PeerLost(fmt::format("rank {} cannot be reached on this host", peer));
  }
  return socket;
}

}  // namespace

LocalMesh::LocalMesh(const RendezvousContext& context)
    : links_(static_cast<size_t>(context.size)),
      stop_(context.options.stop),
      onStop_(stop_, [this] { stopped_.notify(); }) {
  const TimePoint deadline = Clock::now() + context.options.connectTimeout;
  const std::string name = generateRandomToken(kTokenDigits);
  const std::string token = generateRandomToken(kTokenDigits);
  const FileDescriptor listener = openSocket();
  checkSyscall(callWithAbstractAddress(bind, listener, name), "bind");
  checkSyscall(listen(listener.get(), SOMAXCONN), "listen");
  context.publish(name + token);
  for (int peer = 0; peer < context.rank; ++peer) {
    links_[peer].socket = connectTo(peer, context, deadline);
  }
  acceptPeers(context, listener, token, deadline);
}

void LocalMesh::acceptPeers(const RendezvousContext& context, const FileDescriptor& listener,
                            const std::string& token, TimePoint deadline) {
  // Accepted connections are polled until their handshake, so an idle one blocks no other.
  std::vector<FileDescriptor> unverified;
  for (int missingCount = context.size - 1 - context.rank; missingCount > 0;) {
    std::vector<pollfd> watched{stopped_.getPollFd(), {.fd = listener.get(), .events = POLLIN}};
    for (const FileDescriptor& connection : unverified)
      watched.push_back({connection.get(), POLLIN});
    if (!pollUntil(watched, deadline) || stop_.stop_requested()) {
      throw PeerLost(fmt::format(
          "{} of {} ranks on this host did not connect before the timeout ({:g} s) or an abort",
          missingCount, context.size, toSeconds(context.options.connectTimeout)));
    }
    FileDescriptor accepted(
        accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (accepted && isSameUser(accepted)) unverified.push_back(std::move(accepted));

    std::vector<FileDescriptor> stillUnverified;
    for (FileDescriptor& connection : unverified) {
      Handshake handshake{};
      const ssize_t count = recv(connection.get(), &handshake, sizeof handshake, 0);
      if (count < 0 && errno == EAGAIN) {
        stillUnverified.push_back(std::move(connection));
      } else if (count == sizeof handshake && std::ranges::equal(handshake.token, token)) {
        links_.at(handshake.rank).socket = std::move(connection);
        --missingCount;
      }
    }
    unverified = std::move(stillUnverified);
  }
}

std::vector<FileDescriptor> LocalMesh::exchangeDescriptors(const FileDescriptor& local,
                                                           TimePoint deadline) {
  Packet packet;
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int fd = local.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  for (const Link& link : links_) {
    if (link.socket && sendmsg(link.socket.get(), &packet.header, MSG_NOSIGNAL) < 0) {
      if (errno != EPIPE && errno != ECONNRESET) throwErrno("sendmsg");
    }
  }

  std::vector<FileDescriptor> remote(links_.size());
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    Link& link = links_[peer];
    if (!link.socket) continue;
    while (link.received.empty()) sleep(peer, peer, deadline);
    remote[peer] = std::move(link.received.front());
    link.received.pop_front();
  }
  return remote;
}

void LocalMesh::wake(int peer) const {
  // send() fails only if the peer has disconnected, or already has unread wake-ups.
  send(links_[peer].socket.get(), "", 1, MSG_NOSIGNAL);
}

void LocalMesh::sleep(int peer, int otherPeer, TimePoint deadline) {
  if (stop_.stop_requested()) throw PeerLost("the communicator was aborted");
  // Throw for a disconnect only in the call after the one that detects it, so that the caller
  // rechecks its wait condition first. A peer that finished the operation before it exited has
  // satisfied that condition.
  for (const int awaited : {peer, otherPeer}) {
    if (links_[awaited].isDisconnected)
      throw PeerLost(fmt::format("rank {} has disconnected", awaited));
  }
  std::array watched{stopped_.getPollFd(), pollfd{links_[peer].socket.get(), POLLIN},
                     pollfd{links_[otherPeer].socket.get(), POLLIN}};
  if (!pollUntil(watched, deadline)) {
    throw PeerLost(fmt::format("rank {} did not respond before the timeout", peer), peer);
  }
  if (watched[1].revents != 0) receiveAll(links_[peer]);
  if (watched[2].revents != 0 && otherPeer != peer) receiveAll(links_[otherPeer]);
}

void LocalMesh::receiveAll(Link& link) {
  while (true) {
    Packet packet;
    const ssize_t count = recvmsg(link.socket.get(), &packet.header, MSG_CMSG_CLOEXEC);
    // ECONNRESET means only that the peer left wake-ups unread. Its messages can still be read.
    if (count < 0 && errno == ECONNRESET) continue;
    if (count <= 0) {
      link.isDisconnected = count == 0 || errno != EAGAIN;
      return;
    }
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
      link.received.emplace_back(fd);
    }
  }
}

void LocalMesh::shutdown() const {
  for (const Link& link : links_) ::shutdown(link.socket.get(), SHUT_RDWR);
}

}  // namespace lockstep
