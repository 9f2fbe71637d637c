#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace lockstep {

enum class ErrorCode : uint8_t {
  InvalidInput,       // A manifest field, an argument or an input file is invalid.
  ResourceExhausted,  // Memory, disk space or a quota is insufficient.
  Unavailable,        // A file system, host or service failed; the failure may be transient.
  DataLoss,           // Stored data is corrupt or truncated.
  PeerLost,           // Another rank failed or became unreachable.
};

// The base class of the exceptions that carry a status code.
class StatusError : public std::runtime_error {
 public:
  StatusError(ErrorCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

// An error that is reported to the user and is not retried. Its code is InvalidInput, unless it is
// one of the subclasses below.
class InputError : public StatusError {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : StatusError(ErrorCode::InvalidInput, fmt::format(format, std::forward<Args>(args)...)) {}

 protected:
  InputError(ErrorCode code, const std::string& message) : StatusError(code, message) {}
};

template <ErrorCode kCode>
class InputErrorWithCode : public InputError {
 public:
  template <typename... Args>
  explicit InputErrorWithCode(fmt::format_string<Args...> format, Args&&... args)
      : InputError(kCode, fmt::format(format, std::forward<Args>(args)...)) {}
};

using ResourceExhausted = InputErrorWithCode<ErrorCode::ResourceExhausted>;
using Unavailable = InputErrorWithCode<ErrorCode::Unavailable>;
using DataLoss = InputErrorWithCode<ErrorCode::DataLoss>;

// Thrown when the loss or a gradient is NaN or infinite.
class Diverged : public InputError {
 public:
  using InputError::InputError;
};

// Thrown when a communicator has failed. The training state of this worker is still valid, so the
// worker can continue in a re-formed process group.
class PeerLost : public StatusError {
 public:
  static constexpr int kNoRank = -1;

  explicit PeerLost(const std::string& message, int unresponsiveRank = kNoRank)
      : StatusError(ErrorCode::PeerLost, message), unresponsiveRank_(unresponsiveRank) {}

  // Returns the rank that timed out, or kNoRank. A peer that closed its connection is not reported:
  // either it has died, which its pod reports to the coordinator, or it is only propagating the
  // failure of another rank.
  int unresponsiveRank() const { return unresponsiveRank_; }

 private:
  int unresponsiveRank_;
};

// Thrown when the backend fails although no peer is known to have failed. A new communicator may
// fail in the same way.
class BackendFailed : public PeerLost {
 public:
  using PeerLost::PeerLost;
};

// Throws InputError, or its subclass for `code`, which must not be ErrorCode::PeerLost.
[[noreturn]] void throwInputError(ErrorCode code, std::string_view message);

[[noreturn]] void failAssertion(std::string_view invariant, const char* file, int line);

// Aborts the process if `condition` is false. Use it for internal invariants, never for input.
inline void ensure(bool condition, std::string_view invariant, const char* file = __builtin_FILE(),
                   int line = __builtin_LINE()) {
  if (!condition) [[unlikely]] {
    failAssertion(invariant, file, line);
  }
}

// Throws std::system_error for the current errno.
[[noreturn]] void throwErrno(const char* call);

// Returns the `result` of the system call named `call`, or throws std::system_error if it is < 0.
template <typename Result>
Result checkSyscall(Result result, const char* call) {
  if (result < 0) throwErrno(call);
  return result;
}

// Runs `action`, and prefixes `context` to the message of any InputError that it throws. The status
// code is preserved.
template <typename Action>
auto withContext(std::string_view context, Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const InputError& error) {
    throwInputError(error.code(), fmt::format("{}: {}", context, error.what()));
  }
}

}  // namespace lockstep
