#pragma once

#include <cstdint>

// A stateless, counter-based RNG that is cheap enough to call for each tensor element. Its output
// must never change, because training that resumes from a checkpoint must draw the same values.
namespace lockstep {

// Derives a new key that depends on every bit of `key` and `value`.
constexpr uint64_t hashCombine(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Returns 32 random bits for element `index`. It uses only 32-bit arithmetic, so it vectorizes.
constexpr uint32_t getRandomBits(uint64_t key, uint32_t index) {
  uint32_t bits = index * 0x9E3779B9 + static_cast<uint32_t>(key);
  bits = (bits ^ bits >> 16) * 0x85EBCA6B + static_cast<uint32_t>(key >> 32);
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

}  // namespace lockstep
