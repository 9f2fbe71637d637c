#pragma once

#include <exception>
#include <string>

// Declares a C function that the Python package calls. It returns null, or an error message that
// stays valid until the thread's next call.
#define LOCKSTEP_PYTHON_API extern "C" const char*

namespace lockstep {

// Runs `action`, and returns the message of its exception, or null.
template <typename Action>
const char* catchErrorMessage(const Action& action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace lockstep
