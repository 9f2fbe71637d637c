#undef _FORTIFY_SOURCE  // Fortified longjmp aborts on a jump to another fiber's stack.

#include "emulated/device_runtime.h"

#include <ucontext.h>

#include <csetjmp>
#include <span>
#include <vector>

#include "base/error.h"

namespace lockstep::emulated {
namespace {

constexpr unsigned kMaxBlockSize = 1024;

// Each CUDA thread runs as a fiber, which starts with setcontext and is then resumed with longjmp,
// which needs no system call.
struct Fiber {
  std::vector<std::byte> stack;
  std::jmp_buf resumePoint;
  bool isDone = false;
};

struct Barrier {
  unsigned arrived = 0;
  unsigned round = 0;
};

struct Block {
  std::array<Fiber, kMaxBlockSize> fibers;
  std::jmp_buf scheduler;
  const std::function<void()>* kernel;
  Barrier blockBarrier;
  std::array<std::array<Barrier, kMaxBlockSize>, 6> warpBarriers;  // [log2(width)][thread / width]
} currentBlock;

// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
void yield() {
  if (_setjmp(currentBlock.fibers[threadIdx.x].resumePoint) == 0)
    _longjmp(currentBlock.scheduler, 1);
}

[[noreturn]] void runKernelLoop() {
  while (true) {
    (*currentBlock.kernel)();
    currentBlock.fibers[threadIdx.x].isDone = true;
    yield();
  }
}

void resume(Fiber& fiber) {
  if (_setjmp(currentBlock.scheduler) != 0) return;
  if (!fiber.stack.empty()) _longjmp(fiber.resumePoint, 1);
  fiber.stack.resize(size_t{64} << 10);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = fiber.stack.size()};
  makecontext(&context, runKernelLoop, 0);
  setcontext(&context);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

void waitAtBarrier(Barrier& barrier, unsigned threadCount) {
  const unsigned round = barrier.round;
  if (++barrier.arrived == threadCount) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

}  // namespace

void syncWarp(unsigned mask) {
  const auto width = static_cast<unsigned>(std::popcount(mask));
  ensure(mask == ~0U >> (32 - width) << (threadIdx.x % 32 / width * width),
         "mask is an aligned range of lanes that includes threadIdx.x");
  waitAtBarrier(currentBlock.warpBarriers.at(std::countr_zero(width))[threadIdx.x / width], width);
}

// Blocks run in descending order, and threads in ascending order in even blocks and descending
// order in odd ones, to expose kernels that depend on the execution order.
void runGrid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  ensure(grid.x > 0 && block.x > 0 && block.x <= kMaxBlockSize,
         "grid.x > 0 and 0 < block.x <= kMaxBlockSize");
  gridDim = grid;
  currentBlock.kernel = &kernel;
  blockDim = block;
  for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
    for (unsigned thread = 0; thread < block.x; ++thread)
      currentBlock.fibers[thread].isDone = false;
    for (unsigned remaining = block.x, turn = 0; remaining > 0; turn = (turn + 1) % block.x) {
      threadIdx.x = blockIdx.x % 2 == 0 ? turn : block.x - 1 - turn;
      Fiber& fiber = currentBlock.fibers[threadIdx.x];
      if (fiber.isDone) continue;
      resume(fiber);
      remaining -= fiber.isDone ? 1 : 0;
    }
  }
}

}  // namespace lockstep::emulated

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncthreads() {
  lockstep::emulated::waitAtBarrier(lockstep::emulated::currentBlock.blockBarrier, blockDim.x);
}

int __syncthreads_or(bool predicate) {
  static std::array<bool, lockstep::emulated::kMaxBlockSize> predicates;
  predicates[threadIdx.x] = predicate;
  __syncthreads();
  const bool result = std::ranges::contains(std::span(predicates).first(blockDim.x), true);
  __syncthreads();
  return result ? 1 : 0;
}
// NOLINTEND(bugprone-reserved-identifier)
