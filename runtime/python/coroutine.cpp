#include "python/coroutine.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr size_t kCoroutineStackBytes = size_t{8} << 20;

// makecontext cannot portably pass a pointer to its function.
thread_local Coroutine* resumedCoroutine = nullptr;

}  // namespace

Coroutine::Coroutine(std::function<void()> body)
    : body_(std::move(body)), stack_(Mapping::anonymous(kCoroutineStackBytes)) {
  const Bytes stack = stack_.bytes();
  // The guard page turns a stack overflow into a segmentation fault.
  checkSyscall(mprotect(stack.data(), static_cast<size_t>(getpagesize()), PROT_NONE), "mprotect");
  checkSyscall(getcontext(&context_), "getcontext");
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  context_.uc_link = &callerContext_;
  makecontext(&context_, enterBody, 0);
}

void Coroutine::enterBody() {
  Coroutine& self = *resumedCoroutine;
  try {
    self.body_();
  } catch (...) {
    self.exception_ = std::current_exception();
  }
  self.isFinished_ = true;
}

void Coroutine::resume() {
  ensure(!isFinished_, "a finished coroutine is not resumed");
  resumedCoroutine = this;
  checkSyscall(swapcontext(&callerContext_, &context_), "swapcontext");
  if (exception_) std::rethrow_exception(exception_);
}

void Coroutine::suspend() {
  checkSyscall(swapcontext(&context_, &callerContext_), "swapcontext");
}

}  // namespace lockstep
