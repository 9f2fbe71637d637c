#include "pod/output_forwarder.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/file_descriptor.h"

namespace lockstep {
namespace {

// Discards the text if the stream is closed or its disk is full.
void writeToStream(int stream, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(stream, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = stream, .events = POLLOUT};
      pollUntil({&writable, 1}, Clock::now() + 1s);
    } else if (errno != EINTR) {
      return;
    }
  }
}

}  // namespace

struct OutputForwarder::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> chunks;
  std::atomic<size_t> unwrittenBytes = 0;

  [[noreturn]] void writeChunks() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [this] { return !chunks.empty(); });
      const auto [stream, text] = std::move(chunks.front());
      chunks.pop_front();
      lock.unlock();
      writeToStream(stream, text);
      unwrittenBytes -= text.size();
    }
  }
};

OutputForwarder::OutputForwarder() : queue_(std::make_shared<Queue>()) {
  std::thread(&Queue::writeChunks, queue_).detach();
}

void OutputForwarder::enqueue(int stream, std::string text) {
  const std::scoped_lock lock(queue_->mutex);
  queue_->unwrittenBytes += text.size();
  queue_->chunks.emplace_back(stream, std::move(text));
  queue_->changed.notify_one();
}

bool OutputForwarder::isFull() const {
  constexpr size_t kMaxQueuedBytes = size_t{16} << 20;
  return queue_->unwrittenBytes >= kMaxQueuedBytes;
}

bool OutputForwarder::isFlushed() const {
  return queue_->unwrittenBytes == 0;
}

}  // namespace lockstep
