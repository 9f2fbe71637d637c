#pragma once

#include <sys/types.h>

#include <string>

namespace lockstep {

// Returns the stack trace of another thread of this process, with one frame per line, or the reason
// why there is none. The thread runs a signal handler that is not async-signal-safe, so call this
// only if the process is about to exit.
std::string captureStackTrace(pid_t threadId);

}  // namespace lockstep
