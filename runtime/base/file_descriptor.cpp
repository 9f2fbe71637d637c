#include "base/file_descriptor.h"

#include <sys/eventfd.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace lockstep {

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) close(fd_);
}

bool pollUntil(std::span<pollfd> descriptors, TimePoint deadline) {
  while (true) {
    const Duration remaining = std::max(deadline - Clock::now(), Duration::zero());
    const timespec timeout{.tv_sec = remaining / 1s, .tv_nsec = remaining % 1s / 1ns};
    const int ready = ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr);
    if (ready >= 0) return ready > 0;
    if (errno != EINTR) throwErrno("ppoll");
  }
}

int callWithAbstractAddress(int (*call)(int, const sockaddr*, socklen_t),
                            const FileDescriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      ("lockstep/" + name).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

Wakeup::Wakeup() : event_(checkSyscall(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

void Wakeup::notify() const {
  eventfd_write(event_.get(), 1);
}

void Wakeup::clear() const {
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
}

}  // namespace lockstep
