#pragma once

#include <memory>
#include <string>

namespace lockstep {

// Writes to this process's stdout and stderr on a separate thread, so that a terminal or a pipe
// that stops reading does not block the caller.
class OutputForwarder {
 public:
  OutputForwarder();

  // `stream` is STDOUT_FILENO or STDERR_FILENO. The text is queued even if the queue is full.
  void enqueue(int stream, std::string text);
  // While this is true, the caller should stop reading the output that it forwards.
  bool isFull() const;
  bool isFlushed() const;

 private:
  struct Queue;

  // The thread shares the queue and is never joined, because it may be blocked in write().
  std::shared_ptr<Queue> queue_;
};

}  // namespace lockstep
