#pragma once

#include <bit>
#include <cstdint>

// Conversion between float and bfloat16, which is the upper 16 bits of a float.
namespace lockstep {

// Rounds to nearest, with ties to even. NaN is preserved.
constexpr uint16_t toBFloat16Bits(float value) {
  constexpr uint32_t kInfinity = 0x7F800000;
  constexpr uint32_t kQuietNanBit = 0x00400000;
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool isNan = (bits & 0x7FFFFFFF) > kInfinity;
  return static_cast<uint16_t>((isNan ? bits | kQuietNanBit : bits + 0x7FFF + (bits >> 16 & 1)) >>
                               16);
}

constexpr float fromBFloat16Bits(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace lockstep
