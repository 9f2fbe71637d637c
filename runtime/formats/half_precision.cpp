#include "formats/half_precision.h"

#include <cstring>

#include <Eigen/Core>

namespace lockstep {
namespace {

template <typename Float16>
void convertToFloat(ConstBytes source, std::span<float> destination) {
  for (size_t i = 0; i < destination.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, &source[i * sizeof bits], sizeof bits);
    destination[i] = static_cast<float>(Eigen::numext::bit_cast<Float16>(bits));
  }
}

}  // namespace

void convertHalfToFloat(ConstBytes source, std::span<float> destination) {
  convertToFloat<Eigen::half>(source, destination);
}

void convertBFloat16ToFloat(ConstBytes source, std::span<float> destination) {
  convertToFloat<Eigen::bfloat16>(source, destination);
}

}  // namespace lockstep
