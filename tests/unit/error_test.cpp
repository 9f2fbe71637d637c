#include "base/error.h"

#include <optional>

#include <gtest/gtest.h>

#include "base/file.h"

namespace lockstep {
namespace {

// Returns the code of the InputError that `action` throws.
template <typename Action>
std::optional<ErrorCode> catchErrorCode(const Action& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.code();
  }
  return std::nullopt;
}

TEST(ErrorCodes, ArePreservedByWithContext) {
  for (const ErrorCode code : {ErrorCode::InvalidInput, ErrorCode::ResourceExhausted,
                               ErrorCode::Unavailable, ErrorCode::DataLoss}) {
    EXPECT_EQ(
        catchErrorCode([&] { withContext("outer", [&] { throwInputError(code, "inner"); }); }),
        code);
  }
}

TEST(ErrorCodes, DistinguishAFullDiskFromAMissingFile) {
  EXPECT_EQ(catchErrorCode([] { OutputFile("/dev/full", OutputFile::Mode::Append).write("x"); }),
            ErrorCode::ResourceExhausted);
  EXPECT_EQ(catchErrorCode([] { mapFile("/proc/self/missing"); }), ErrorCode::InvalidInput);
}

TEST(ErrorCodes, PeerLostIsNotAnInputError) {
  static_assert(!std::is_base_of_v<InputError, PeerLost>);
  EXPECT_EQ(BackendFailed("timeout").code(), ErrorCode::PeerLost);
}

}  // namespace
}  // namespace lockstep
