#pragma once

#include <string>
#include <vector>

#include <fmt/core.h>

#include "base/memory.h"

// Helpers that build the bytes of data files for tests.

namespace lockstep {

template <typename T>
std::string toByteString(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Builds a file as numpy.save does. `type`, `shape` and `fortranOrder` are Python literals.
inline std::string makeNpyFile(std::string_view type, std::string_view shape,
                               const std::string& data, std::string_view fortranOrder = "False") {
  constexpr size_t kPreambleBytes = 10;
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}), }}", type,
                                   fortranOrder, shape);
  header.resize(roundUp<size_t>(kPreambleBytes + header.size() + 1, 64) - kPreambleBytes, ' ');
  header.back() = '\n';
  return std::string("\x93NUMPY\1\0", 8) +
         toByteString(std::vector{static_cast<uint16_t>(header.size())}) + header + data;
}

}  // namespace lockstep
