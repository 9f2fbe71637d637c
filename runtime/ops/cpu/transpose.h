#pragma once

#include "tensor/tensor_view.h"

namespace lockstep {

// Transposes `rows` of an F32 matrix into the same columns of `destination`, in register tiles.
void transposeRows(TensorView source, IndexRange rows, TensorView destination);

}  // namespace lockstep
