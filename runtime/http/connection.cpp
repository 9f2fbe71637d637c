#include "http/connection.h"

#include "base/file_descriptor.h"

namespace lockstep::http {
namespace {

constexpr Duration kIdleTimeout = 60s;
constexpr Duration kTransferTimeout = 30s;
constexpr size_t kBytesPerDeadlineRenewal = size_t{1} << 20;

bool waitForSocket(int socket, short events, TimePoint deadline) {
  pollfd pollFd{.fd = socket, .events = events};
  return pollUntil({&pollFd, 1}, deadline);
}

BIO* openBio(int socket, SSL_CTX* tls) {
  BIO_socket_nbio(socket, 1);
  BIO* const plain = BIO_new_socket(socket, BIO_NOCLOSE);
  return tls == nullptr ? plain : BIO_push(BIO_new_ssl(tls, /*client=*/0), plain);
}

}  // namespace

std::string getPeerAddress(int socket) {
  sockaddr_in peer{};
  socklen_t length = sizeof peer;
  getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &length);
  return inet_ntoa(peer.sin_addr);
}

Connection::Connection(int socket, SSL_CTX* tls)
    : socket_(socket), peer_(getPeerAddress(socket)), bio_(openBio(socket, tls), BIO_free_all) {}

bool Connection::waitForRequest() {
  deadline_ = Clock::now() + kIdleTimeout;
  return fillBuffer();
}

void Connection::setReadLimit(size_t bytes) {
  allowedBytes_ = bytes;
  bytesSinceRenewal_ = 0;
  deadline_ = Clock::now() + kTransferTimeout;
}

bool Connection::isPeerClosed() const {
  return waitForSocket(socket_, POLLRDHUP, Clock::now());
}

bool Connection::waitForRetry(TimePoint deadline) const {
  return BIO_should_retry(bio_.get()) != 0 &&
         waitForSocket(socket_, BIO_should_write(bio_.get()) != 0 ? POLLOUT : POLLIN, deadline);
}

bool Connection::fillBuffer() {
  while (unread_.empty()) {
    size_t count = 0;
    ERR_clear_error();  // Stale errors in OpenSSL's error queue would be attributed to this read.
    if (BIO_read_ex(bio_.get(), buffer_.data(), buffer_.size(), &count) == 1) {
      unread_ = {buffer_.data(), count};
    } else if (!waitForRetry(deadline_)) {
      return false;
    }
  }
  return true;
}

ssize_t Connection::read(char* to, size_t size) {
  if (allowedBytes_ == 0 || !fillBuffer()) return -1;
  const size_t count = unread_.copy(to, std::min(size, allowedBytes_));
  unread_.remove_prefix(count);
  allowedBytes_ -= count;
  bytesSinceRenewal_ += count;
  if (bytesSinceRenewal_ >= kBytesPerDeadlineRenewal) setReadLimit(allowedBytes_);
  return static_cast<ssize_t>(count);
}

ssize_t Connection::write(const char* from, size_t size) {
  for (size_t sent = 0; sent < size;) {
    size_t count = 0;
    ERR_clear_error();
    if (BIO_write_ex(bio_.get(), from + sent, size - sent, &count) == 1) {
      sent += count;
    } else if (!waitForRetry(Clock::now() + kTransferTimeout)) {
      return -1;
    }
  }
  return static_cast<ssize_t>(size);
}

}  // namespace lockstep::http
