#pragma once

#include <memory>
#include <string>

#include "base/file.h"
#include "base/memory.h"

struct XXH3_state_s;

namespace lockstep {

// Computes a 128-bit XXH3 hash incrementally. It detects corruption, but is not cryptographic.
class Checksum {
 public:
  Checksum();

  Checksum& add(ConstBytes bytes);
  std::string toHex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

inline std::string computeFileChecksum(const Path& path) {
  return Checksum().add(mapFile(path).bytes()).toHex();
}

}  // namespace lockstep
