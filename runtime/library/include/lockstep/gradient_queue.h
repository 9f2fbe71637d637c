#pragma once

#include <optional>
#include <span>

#include "lockstep/process_group.h"

namespace lockstep {

// Averages gradients in the background, highest priority first. All ranks must submit the same
// sizes in the same order. Rank 0 chooses the next gradient, so the ranks' timing may differ.
//
// The constructor is collective. The queue has a separate communicator, so the group remains
// usable. All methods are thread-safe. After a peer fails, every call throws std::runtime_error.
class GradientQueue {
 public:
  using Ticket = uint64_t;
  using Timeout = std::optional<std::chrono::nanoseconds>;

  // `group` must outlive the queue.
  explicit GradientQueue(ProcessGroup& group, size_t maxInFlight = 16);
  // Aborts the all-reduces that are still in flight, on this rank and on its peers.
  ~GradientQueue();

  // Blocks while `maxInFlight` gradients are unfinished. Do not access `gradient` until its
  // all-reduce has finished.
  Ticket submit(std::span<float> gradient, int priority = 0);

  // These return false if `timeout` expires first.
  bool wait(Ticket ticket, Timeout timeout = std::nullopt);
  bool waitForAll(Timeout timeout = std::nullopt);
  size_t inFlight() const;

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace lockstep
