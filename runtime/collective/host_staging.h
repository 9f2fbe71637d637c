#pragma once

#include <deque>

#include "collective/communicator.h"

namespace lockstep {

// Adapts blocking collectives on host memory to device memory and streams. On a GPU it copies
// through pinned memory, and on the CPU it works in place. Operations on Stream::Comm run on the
// communicator's background thread.
class HostStaging {
 public:
  using HostOperation = std::function<void(TypedSpan input, TypedSpan output)>;

  HostStaging(Communicator& comm, Device& device) : comm_(comm), gpu_(device.accelerator()) {}

  // Calls `operation` with a host copy of `input`, and with a host buffer that is then copied to
  // `output`. If `input` and `output` are the same range, so are the two host spans.
  void run(TypedSpan input, TypedSpan output, Stream stream, const HostOperation& operation);
  // Waits for all operations on Stream::Comm, and enqueues the copies of their outputs on the
  // compute stream. Throws the first failure.
  void wait();

 private:
  struct Buffer {
    std::optional<PinnedArray<std::byte>> memory;
    std::unique_ptr<Event> inputCopied;
    TypedSpan hostInput;
    TypedSpan hostOutput;
    TypedSpan deviceOutput;
  };

  // Enqueues the copy of `input` into `buffer`, and returns a task that runs `operation` on it.
  std::function<void()> stage(Buffer& buffer, TypedSpan input, TypedSpan output,
                              const HostOperation& operation);
  void enqueueOutputCopy(const Buffer& buffer);

  Communicator& comm_;
  Accelerator* gpu_;  // Null on the CPU.
  Buffer blockingBuffer_;
  std::deque<Buffer> backgroundBuffers_;  // Entry i is the buffer of pending_[i].
  std::vector<std::future<void>> pending_;
};

}  // namespace lockstep
