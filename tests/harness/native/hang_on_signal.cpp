// An LD_PRELOAD library that makes a thread hang once it receives SIGWINCH.

#include <unistd.h>

#include <csignal>

namespace {

void hang(int /*signal*/) {
  while (true) pause();
}

[[gnu::constructor]] void installHandler() {
  std::signal(SIGWINCH, hang);
}

}  // namespace
