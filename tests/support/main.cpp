#include <cstdlib>

#include <gmock/gmock.h>

int main(int argc, char** argv) {
  // Property tests use a fixed seed, unless RC_PARAMS is set.
  setenv("RC_PARAMS", "seed=1", /*replace=*/0);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
