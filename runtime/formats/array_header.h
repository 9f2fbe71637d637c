#pragma once

#include "base/typed_span.h"

namespace lockstep {

// Describes the layout of an array in a file.
struct ArrayHeader {
  Shape shape;
  DType type = DType::U8;
  bool isFloat16 = false;  // If this is true, `type` is U16.
  bool bigEndian = false;
  bool columnMajor = false;
  size_t dataOffset = 0;
};

// This is the maximum size of an IDX or .npy header.
constexpr size_t kMaxArrayHeaderBytes = 65536 + 16;

// Parses the start of an IDX or .npy file.
ArrayHeader parseArrayHeader(ConstBytes start);

// Returns the .npy header for a row-major float32 array of `shape`.
std::string makeNpyFloatHeader(const Shape& shape);

}  // namespace lockstep
