#pragma once

#include "tensor/tensor_view.h"

// Access to an F32 or BF16 tensor by the offset of an element, for reference implementations.
namespace lockstep::emulated {

inline double loadElement(TensorView tensor, size_t offset) {
  return visitFloatType(
      tensor.dtype, [&]<typename T>(T) { return static_cast<float>(tensor.getRow<T>(0)[offset]); });
}

inline void storeElement(TensorView tensor, size_t offset, double value) {
  visitFloatType(tensor.dtype, [&]<typename T>(T) {
    tensor.getRow<T>(0)[offset] = static_cast<T>(static_cast<float>(value));
  });
}

}  // namespace lockstep::emulated
