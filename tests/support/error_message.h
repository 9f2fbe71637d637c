#pragma once

#include <string>

#include <gmock/gmock.h>

#include "base/error.h"

namespace lockstep {

using testing::HasSubstr;

// Returns the message of the Error that `action` throws. Fails the test if it does not throw.
template <typename Error = InputError, typename Action>
std::string getErrorMessage(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "expected an exception, but none was thrown";
  return "";
}

}  // namespace lockstep
