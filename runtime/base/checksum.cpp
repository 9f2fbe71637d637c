#include "base/checksum.h"

#include <fmt/core.h>
#include <xxhash.h>

namespace lockstep {

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_128bits_reset(state_.get());
}

Checksum& Checksum::add(ConstBytes bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::toHex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace lockstep
