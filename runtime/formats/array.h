#pragma once

#include "base/file.h"
#include "base/typed_span.h"

namespace lockstep {

// An array loaded from a file, in row-major order and native byte order. A file that already has
// that layout is memory-mapped instead of copied.
struct Array {
  Shape shape;
  TypedSpan values;  // The values must not be modified.
  Mapping storage;
  std::shared_ptr<const Array> base;  // For a view, this owns the data, and `storage` is empty.
};

// Reads an IDX or .npy file, optionally gzipped. The format is detected from the content.
Array readArray(const Path& path);

// Reads only the header of an IDX or .npy file, and returns the array's shape.
Shape readArrayShape(const Path& path);

}  // namespace lockstep
