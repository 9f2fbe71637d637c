#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <span>
#include <string>
#include <utility>

#include "base/clock.h"

namespace lockstep {

// Owns a file descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Waits until one of `descriptors` is ready. Returns false if `deadline` passes first.
bool pollUntil(std::span<pollfd> descriptors, TimePoint deadline);

// Binds or connects a Unix socket to `name` in the abstract namespace, which creates no file.
// `call` is bind or connect, and its result is returned.
int callWithAbstractAddress(int (*call)(int, const sockaddr*, socklen_t),
                            const FileDescriptor& socket, const std::string& name);

// Wraps an eventfd, with which any thread can wake a thread that is blocked in poll.
class Wakeup {
 public:
  Wakeup();

  void notify() const;
  void clear() const;
  pollfd getPollFd() const { return {.fd = event_.get(), .events = POLLIN}; }

 private:
  FileDescriptor event_;
};

}  // namespace lockstep
