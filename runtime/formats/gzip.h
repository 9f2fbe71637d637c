#pragma once

#include <vector>

#include "base/memory.h"

namespace lockstep {

bool isGzip(ConstBytes file);

// Decompresses at most the first `limit` bytes.
std::vector<std::byte> gunzipPrefix(ConstBytes file, size_t limit);

// Decompresses the entire file, whose content must be exactly `size` bytes.
Mapping gunzip(ConstBytes file, size_t size);

}  // namespace lockstep
