// Debian 12 ships Gloo from May 2022, and Debian 13 ships Gloo from December 2023. Each "Defect"
// below names the upstream code that makes a workaround necessary.

#include "collective/gloo/gloo_connection.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <thread>

#include <gloo/common/error.h>
#include <gloo/common/logging.h>
#include <gloo/transport/context.h>
#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>

#include "base/error.h"
#include "base/synchronized.h"

// Defect: tcp::Address::fromPeerName throws on Gloo's event thread, which terminates the process,
// if a peer resets a connection before it is accepted. This definition interposes the library's.
// The first read then reports the lost connection.
gloo::transport::tcp::Address gloo::transport::tcp::Address::fromPeerName(int fd) {
  sockaddr_storage address{.ss_family = AF_INET};
  socklen_t length = sizeof address;
  getpeername(fd, reinterpret_cast<sockaddr*>(&address), &length);
  return Address(address);
}

namespace lockstep {
namespace {

namespace tcp = gloo::transport::tcp;

// Returns the SO_SNDBUF size that the kernel granted.
size_t enlargeSendBuffer(const FileDescriptor& socket) {
  int bytes = 16 << 20;
  socklen_t length = sizeof bytes;
  checkSyscall(setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &bytes, length), "setsockopt");
  checkSyscall(getsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &bytes, &length), "getsockopt");
  return static_cast<size_t>(bytes);
}

// Defect: tcp::Pair accepts a message that is shorter than the receive buffer, and terminates the
// process on a longer one. It does report an unexpected slot (Gloo's message tag), so the slot
// encodes the message size.
int getSlot(size_t messageBytes) {
  return static_cast<int>(messageBytes % INT_MAX);
}

const tcp::Address& getTcpAddress(const gloo::transport::Pair& pair) {
  return static_cast<const tcp::Address&>(pair.address());
}

bool isBoundTo(int descriptor, const sockaddr_storage& expected) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  return getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
         address.ss_family == expected.ss_family && std::memcmp(&address, &expected, length) == 0;
}

bool isNonBlocking(const FileDescriptor& socket) {
  return (fcntl(socket.get(), F_GETFL) & O_NONBLOCK) != 0;
}

// Defect: in synchronous mode a pair can be neither polled nor aborted (close() waits for the mutex
// that a blocked read holds), and it does not expose its socket. So this function searches the
// process's descriptors for the socket: it has the pair's local address, and setSync() makes it
// blocking.
FileDescriptor switchToSyncMode(gloo::transport::Pair& pair) {
  static std::mutex mutex;  // Pairs may share a local address, so only one may switch at a time.
  const std::scoped_lock lock(mutex);
  const sockaddr_storage address = getTcpAddress(pair).getSockaddr();
  std::vector<FileDescriptor> candidates;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    if (!isBoundTo(descriptor, address)) continue;
    // Another thread may have closed the descriptor since, so the duplicate is checked again.
    FileDescriptor duplicate(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    if (duplicate && isBoundTo(duplicate.get(), address) && isNonBlocking(duplicate)) {
      candidates.push_back(std::move(duplicate));
    }
  }
  pair.setSync(/*enable=*/true, /*busyPoll=*/false);
  const auto found = std::ranges::find_if_not(candidates, isNonBlocking);
  return found == candidates.end() ? FileDescriptor() : std::move(*found);
}

}  // namespace

// Defect: each step of connecting or closing waits for an iteration of tcp::Loop, which sleeps for
// 10 ms when idle. While a handle from acquireFastPolling() exists, a timer wakes the loop every
// 200 us.
class GlooContext::EventLoop : public tcp::Handler {
 public:
  // Defect: in the 2023 Gloo, destroying a tcp::Device soon after its use crashes, so each
  // EventLoop and its device are deliberately leaked.
  static EventLoop& getInstance(const std::string& address) {
    static auto& loops = *new Synchronized<std::map<std::pair<pid_t, std::string>, EventLoop>>;
    return loops.lock()->try_emplace({getpid(), address}, address).first->second;
  }

  explicit EventLoop(const std::string& address)
      : device(tcp::CreateDevice(tcp::attr(address.c_str()))) {
    static_cast<tcp::Device&>(*device).registerDescriptor(timer_.get(), EPOLLIN, this);
  }

  void adjustFastPollerCount(int change) {
    const auto count = fastPollerCount_.lock();
    *count += change;
    const timespec period{.tv_nsec = *count > 0 ? 200'000 : 0};
    const itimerspec setting{period, period};
    timerfd_settime(timer_.get(), 0, &setting, nullptr);
  }

  void handleEvents(int /*events*/) override {
    uint64_t ticks = 0;
    std::ignore = read(timer_.get(), &ticks, sizeof ticks);
  }

  const std::shared_ptr<gloo::transport::Device> device;

 private:
  Synchronized<int> fastPollerCount_;
  FileDescriptor timer_{
      checkSyscall(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd")};
};

GlooContext::GlooContext(const std::string& address, int rank, int size)
    : loop_(EventLoop::getInstance(address)), context_(loop_.device->createContext(rank, size)) {
  std::signal(SIGPIPE, SIG_IGN);  // Defect: tcp::Pair writes without MSG_NOSIGNAL.
  context_->setTimeout(gloo::kNoTimeout);
}

std::shared_ptr<void> GlooContext::acquireFastPolling() const {
  loop_.adjustFastPollerCount(1);
  return {&loop_, [](EventLoop* loop) { loop->adjustFastPollerCount(-1); }};
}

// State shared with the thread that runs Pair::connect, which may outlive the GlooConnection.
struct GlooConnection::State {
  std::shared_ptr<gloo::transport::Context> context;
  std::unique_ptr<gloo::transport::Pair> pair;
  std::mutex mutex;
  std::condition_variable_any finished;
  std::optional<bool> isConnected;  // Empty while Pair::connect runs.
};

GlooConnection::GlooConnection(const GlooContext& context, int peer)
    : state_(std::make_shared<State>(context.context_,
                                     std::move(context.context_->createPair(peer)))) {}

GlooConnection::~GlooConnection() = default;

std::vector<char> GlooConnection::getAddress() const {
  return state_->pair->address().bytes();
}

// Defect: in the 2023 Gloo, a connect cannot be cancelled. If the connection arrives after a
// timeout or close(), tcp::Pair::connectCallback reopens the pair, and the event thread then aborts
// or spins. So Pair::connect runs with no timeout on a thread that owns the pair. After a
// cancellation, that thread stays asleep until the connection arrives, and then destroys the pair
// normally.
bool GlooConnection::connect(const std::vector<char>& peerAddress, TimePoint deadline,
                             const std::stop_token& stop) try {
  // A pair without a sequence number identifies the 2022 Gloo, in which each pair has its own
  // listener, and close() safely cancels a connect.
  const bool isCancellable =
      getTcpAddress(*state_->pair).getSeq() == tcp::Address::kSequenceNumberUnset;
  std::thread connector([state = state_, peerAddress] {
    bool isConnected = false;
    try {
      state->pair->connect(peerAddress);
      isConnected = true;
    } catch (const std::exception&) {
    }
    const std::scoped_lock lock(state->mutex);
    state->isConnected = isConnected;
    state->finished.notify_all();
  });
  std::unique_lock lock(state_->mutex);
  if (!state_->finished.wait_until(lock, stop, deadline,
                                   [this] { return state_->isConnected.has_value(); })) {
    lock.unlock();
    connector.detach();
    if (isCancellable) state_->pair->close();
    return false;
  }
  lock.unlock();
  connector.join();
  if (!*state_->isConnected) return false;
  socket_ = switchToSyncMode(*state_->pair);
  return static_cast<bool>(socket_);
} catch (const gloo::Exception&) {
  return false;
} catch (const gloo::EnforceNotMet&) {
  return false;
}

// A socket polls as writable once a third of its send buffer is free, so a chunk of at most a
// quarter of the buffer can then be sent without blocking.
size_t GlooConnection::getMaxChunkBytes() {
  constexpr size_t kCacheSizedBytes = size_t{256} << 10;
  const FileDescriptor probe(
      checkSyscall(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  return std::min(kCacheSizedBytes, std::bit_floor(enlargeSendBuffer(probe) / 4));
}

bool GlooConnection::send(Bytes chunk, size_t messageBytes) {
  try {
    state_->pair->createSendBuffer(getSlot(messageBytes), chunk.data(), chunk.size())->send();
  } catch (const gloo::Exception&) {
    return false;
  }
  // Defect: tcp::Pair::send sets SO_SNDBUF to the size of each message that is the largest so far,
  // which shrinks the buffer so that a send can block. The first chunk is the largest, so the
  // buffer needs to be enlarged only once.
  if (!std::exchange(hasSent_, true)) enlargeSendBuffer(socket_);
  return true;
}

GlooConnection::ReceiveStatus GlooConnection::receive(Bytes chunk, size_t messageBytes) try {
  state_->pair->createRecvBuffer(getSlot(messageBytes), chunk.data(), chunk.size())->waitRecv();
  return ReceiveStatus::Received;
} catch (const gloo::Exception&) {
  return ReceiveStatus::Disconnected;
} catch (const gloo::EnforceNotMet&) {
  return ReceiveStatus::SizeMismatch;
}

}  // namespace lockstep
