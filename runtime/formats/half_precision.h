#pragma once

#include <span>

#include "base/memory.h"

namespace lockstep {

// Each function reads destination.size() 16-bit values from `source`, which need not be aligned,
// and converts them to float.
void convertHalfToFloat(ConstBytes source, std::span<float> destination);
void convertBFloat16ToFloat(ConstBytes source, std::span<float> destination);

}  // namespace lockstep
