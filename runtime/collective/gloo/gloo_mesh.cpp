#include "collective/gloo/gloo_mesh.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <bit>
#include <condition_variable>
#include <mutex>

#include <nlohmann/json.hpp>

#include "base/spin.h"

namespace lockstep {
namespace {

// All ranks connect in one global order, which prevents deadlock. Connections that share no rank
// are adjacent in that order, which keeps chains of waiting ranks short.
std::vector<int> listPeersInConnectionOrder(const RendezvousContext& context) {
  const auto& directPeers = context.options.directPeers;
  std::vector<int> peers;
  for (int peer = 0; peer < context.size; ++peer) {
    const auto distance = static_cast<unsigned>(std::abs(peer - context.rank));
    const bool isNeeded = !directPeers || std::ranges::contains(*directPeers, peer) ||
                          std::has_single_bit(distance) ||
                          std::has_single_bit(context.size - distance);
    if (distance > 0 && isNeeded) peers.push_back(peer);
  }
  std::ranges::sort(peers, {}, [&](int peer) {
    const int distance = std::abs(peer - context.rank);
    const int lower = std::min(peer, context.rank);
    return std::tuple(distance, lower / distance % 2, lower);
  });
  return peers;
}

template <typename Value>
void setSocketOption(int socket, int level, int option, Value value) {
  checkSyscall(setsockopt(socket, level, option, &value, sizeof value), "setsockopt");
}

void enableKeepAlive(int socket) {
  setSocketOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  setSocketOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  setSocketOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  setSocketOption(socket, IPPROTO_TCP, TCP_KEEPCNT, 127);
}

// The kernel of a busy or frozen peer still acknowledges data and keep-alive probes, so missing
// acknowledgments indicate a link failure.
bool isLinkDown(int socket, Duration timeout) {
  tcp_info info{};
  socklen_t length = sizeof info;
  return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         (info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2) &&
         info.tcpi_last_ack_recv * 1ms >= timeout;
}

}  // namespace

GlooMesh::GlooMesh(const RendezvousContext& context)
    : linkTimeout_(context.options.linkTimeout),
      peers_(listPeersInConnectionOrder(context)),
      chunkBytes_(static_cast<size_t>(context.size), GlooConnection::getMaxChunkBytes()),
      gloo_(context.options.address, context.rank, context.size),
      fastPolling_(gloo_.acquireFastPolling()),
      connections_(static_cast<size_t>(context.size)),
      chunkBuffer_(Mapping::anonymous(chunkBytes_.front())) {
  connect(context);
  fastPolling_.reset();
  onStop_.emplace(context.options.stop, [this] { shutdown(); });
  linkWatcher_ = std::jthread([this](const std::stop_token& stop) { watchLinks(stop); });
  setStallTimeout(context.options.connectTimeout);
  handshake();
  setStallTimeout(context.options.stallTimeout);
}

GlooMesh::~GlooMesh() {
  fastPolling_ = gloo_.acquireFastPolling();
}

void GlooMesh::connect(const RendezvousContext& context) {
  const CommunicatorOptions& options = context.options;
  const TimePoint deadline = Clock::now() + options.connectTimeout;
  nlohmann::json local{{"chunkBytes", chunkBytes_.front()}};
  for (const int peer : peers_) {
    local[std::to_string(peer)] = connections_[peer].emplace(gloo_, peer).getAddress();
  }
  context.publish(local.dump());

  for (const int peer : peers_) {
    const auto remote = nlohmann::json::parse(context.getPublishedValue(peer, deadline));
    chunkBytes_[peer] = std::min(chunkBytes_[peer], remote.at("chunkBytes").get<size_t>());
    const auto address = remote.at(std::to_string(context.rank)).get<std::vector<char>>();
    if (!connections_[peer]->connect(address, Clock::now() + options.connectTimeout,
                                     options.stop) ||
        options.stop.stop_requested()) {
      throw PeerLost(fmt::format("cannot connect to rank {}", peer),
                     Clock::now() >= deadline ? peer : PeerLost::kNoRank);
    }
    enableKeepAlive(getSocket(peer));
  }
}

// The kernel accepts a connection even for a frozen peer, so only a message proves that the peer is
// running. The message has the maximum chunk size, because GlooConnection::send requires the first
// chunk to be the largest.
void GlooMesh::handshake() {
  for (const int peer : peers_) {
    const Bytes message = chunkBuffer_.bytes().first(chunkBytes_[peer]);
    sendRecv({message, peer}, {message, peer});
  }
  bytesSent_ = 0;
}

int GlooMesh::getSocket(int peer) const {
  return peer >= 0 && connections_[peer] ? connections_[peer]->socket().get() : -1;
}

void GlooMesh::setStallTimeout(Duration timeout) {
  stallTimeout_ = timeout;
  const timeval value{.tv_sec = timeout / 1s, .tv_usec = timeout % 1s / 1us};
  for (const int peer : peers_) {
    setSocketOption(getSocket(peer), SOL_SOCKET, SO_RCVTIMEO, value);
    setSocketOption(getSocket(peer), SOL_SOCKET, SO_SNDTIMEO, value);
  }
}

int GlooMesh::findUnreachablePeer(Duration timeout) const {
  for (int peer = 0; peer < std::ssize(connections_); ++peer) {
    if (connections_[peer] && isLinkDown(getSocket(peer), timeout)) return peer;
  }
  return PeerLost::kNoRank;
}

void GlooMesh::watchLinks(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any timer;
  while (!timer.wait_for(lock, stop, linkTimeout_ / 16, [&] { return stop.stop_requested(); })) {
    if (findUnreachablePeer(linkTimeout_) != PeerLost::kNoRank) return shutdown();
  }
}

void GlooMesh::shutdown() const {
  for (const int peer : peers_) ::shutdown(getSocket(peer), SHUT_RDWR);
}

void GlooMesh::pollForDisconnect(Duration timeout) const {
  std::vector<pollfd> watched;
  watched.reserve(peers_.size());
  for (const int peer : peers_) watched.push_back({getSocket(peer), POLLRDHUP});
  if (!pollUntil(watched, Clock::now() + timeout)) return;
  const auto closed =
      std::ranges::find_if(watched, [](pollfd entry) { return entry.revents != 0; });
  throw diagnoseLoss(peers_[closed - watched.begin()], Clock::now());
}

void GlooMesh::closeGracefully(Duration timeout) const {
  const TimePoint deadline = Clock::now() + timeout;
  for (const int peer : peers_) send(getSocket(peer), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  for (const int peer : peers_) {
    pollfd response{getSocket(peer), POLLIN};
    pollUntil({&response, 1}, deadline);
  }
}

PeerLost GlooMesh::diagnoseLoss(int peer, TimePoint waitStartTime) const {
  // Use half of linkTimeout_: a peer may have detected the same outage earlier and disconnected,
  // before the full timeout has elapsed on this rank.
  if (const int rank = findUnreachablePeer(linkTimeout_ / 2); rank != PeerLost::kNoRank) {
    return PeerLost(fmt::format("the link to rank {} is down", rank), rank);
  }
  if (Clock::now() - waitStartTime >= stallTimeout_) {
    return PeerLost(
        fmt::format("rank {} did not respond within {:g} s", peer, toSeconds(stallTimeout_)), peer);
  }
  return PeerLost(fmt::format("rank {} has disconnected", peer));
}

// A chunk is sent only when it fits the socket's buffer, so ranks that send to each other cannot
// deadlock.
void GlooMesh::sendRecv(Transfer outgoing, Transfer incoming, const ChunkHandler& handler) {
  const size_t sendBytes = outgoing.bytes.size();
  const size_t receiveBytes = incoming.bytes.size();
  const bool inPlace = handler && sendBytes > 0 && outgoing.bytes.data() == incoming.bytes.data();
  for (size_t sent = 0, received = 0; sent < sendBytes || received < receiveBytes;) {
    const bool mayReceive = received < receiveBytes && (!inPlace || received < sent);
    const Readiness ready = waitForReadiness(sent < sendBytes ? outgoing.peer : PeerLost::kNoRank,
                                             mayReceive ? incoming.peer : PeerLost::kNoRank);
    // Pause sending while `sent` is more than one chunk ahead of `received` and data is readable,
    // so that the data in the socket buffers stays in the CPU cache.
    const bool isReceiveLagging = ready.canReceive && sent > received + chunkBytes_[incoming.peer];
    if (ready.canSend && !isReceiveLagging) {
      const size_t count = std::min(chunkBytes_[outgoing.peer], sendBytes - sent);
      sendChunk(outgoing.peer, outgoing.bytes.subspan(sent, count), sendBytes);
      sent += count;
    }
    if (ready.canReceive) {
      const size_t count = std::min(chunkBytes_[incoming.peer], receiveBytes - received);
      const Bytes chunk =
          handler ? chunkBuffer_.bytes().first(count) : incoming.bytes.subspan(received, count);
      receiveChunk(incoming.peer, chunk, receiveBytes);
      if (handler) handler(received, chunk);
      received += count;
    }
  }
}

GlooMesh::Readiness GlooMesh::waitForReadiness(int sendPeer, int receivePeer) {
  for (const int peer : {sendPeer, receivePeer}) {
    ensure(peer < 0 || connections_[peer].has_value(), "peer must be in options.directPeers");
  }
  std::array watched{pollfd{getSocket(sendPeer), POLLOUT}, pollfd{getSocket(receivePeer), POLLIN}};
  if (!spinUntil(/*busyPollCount=*/4,
                 [&] { return poll(watched.data(), watched.size(), 0) > 0; })) {
    const TimePoint startTime = Clock::now();
    if (!pollUntil(watched, startTime + stallTimeout_)) {
      throw diagnoseLoss(receivePeer < 0 ? sendPeer : receivePeer, startTime);
    }
  }
  return {.canSend = watched[0].revents != 0, .canReceive = watched[1].revents != 0};
}

void GlooMesh::sendChunk(int peer, Bytes chunk, size_t messageBytes) {
  const TimePoint startTime = Clock::now();
  if (!connections_[peer]->send(chunk, messageBytes)) throw diagnoseLoss(peer, startTime);
  bytesSent_ += chunk.size();
}

void GlooMesh::receiveChunk(int peer, Bytes chunk, size_t messageBytes) {
  // Spin until all of a multi-packet chunk has arrived, because a blocking read would sleep between
  // its packets.
  constexpr size_t kSinglePacketBytes = size_t{32} << 10;
  if (chunk.size() > kSinglePacketBytes) {
    spinUntil(/*busyPollCount=*/0, [&] {
      int available = 0;
      return ioctl(getSocket(peer), FIONREAD, &available) < 0 || available >= std::ssize(chunk);
    });
  }
  const TimePoint startTime = Clock::now();
  using enum GlooConnection::ReceiveStatus;
  const auto status = connections_[peer]->receive(chunk, messageBytes);
  if (status == Disconnected) throw diagnoseLoss(peer, startTime);
  if (status == SizeMismatch) {
    throw InputError("rank {} sent a message of the wrong size; expected {} bytes", peer,
                     messageBytes);
  }
}

}  // namespace lockstep
