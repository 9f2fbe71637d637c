#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>

#include "base/memory.h"

namespace lockstep {

// A stackful coroutine. Unlike a C++20 coroutine, it can suspend at any depth of its call stack.
// It runs on the thread that resumes it. Run it to its end before destroying it.
class Coroutine {
 public:
  explicit Coroutine(std::function<void()> body);
  Coroutine(const Coroutine&) = delete;
  Coroutine& operator=(const Coroutine&) = delete;

  // Runs the body until it calls suspend() or returns. Rethrows the body's exception.
  void resume();
  void suspend();

 private:
  static void enterBody();

  std::function<void()> body_;
  Mapping stack_;
  ucontext_t context_{};
  ucontext_t callerContext_{};
  std::exception_ptr exception_;
  bool isFinished_ = false;
};

}  // namespace lockstep
