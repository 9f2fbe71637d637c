// Usage: lockstep-simulation FIRST_SEED COUNT. With a COUNT of 1, it prints a trace of that seed.

#include <csignal>
#include <cstdlib>

#include <fmt/core.h>

#include "simulation/world.h"

namespace {

uint64_t currentSeed = 0;

// A failed assertion in the code under test aborts the process, so the signal handler prints the
// seed that reproduces it.
void printAbortedSeed(int /*signal*/) {
  fmt::print(stderr, "seed {} aborted\n", currentSeed);
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGABRT, printAbortedSeed);
  if (argc != 3) {
    fmt::print(stderr, "usage: lockstep-simulation FIRST_SEED COUNT\n");
    return 2;
  }
  const uint64_t firstSeed = std::strtoull(argv[1], nullptr, 10);
  const uint64_t seedCount = std::strtoull(argv[2], nullptr, 10);
  size_t generationCount = 0;
  size_t attemptCount = 0;
  for (currentSeed = firstSeed; currentSeed < firstSeed + seedCount; ++currentSeed) {
    lockstep::simulation::World world(currentSeed, /*isTracing=*/seedCount == 1);
    try {
      world.run();
    } catch (const std::exception& violation) {
      fmt::print("seed {} violates the invariant: {}\n", currentSeed, violation.what());
      return 1;
    }
    generationCount += world.groups.size();
    attemptCount += world.attempts.size();
  }
  fmt::print("{} seeds passed, with {} generations and {} command attempts\n", seedCount,
             generationCount, attemptCount);
  return 0;
}
