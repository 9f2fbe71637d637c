#include "formats/array.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "formats/array_header.h"
#include "formats/gzip.h"
#include "formats/half_precision.h"

namespace lockstep {
namespace {

size_t getExpectedFileBytes(const ArrayHeader& header) {
  return header.dataOffset + countElements(header.shape) * getElementSize(header.type);
}

ArrayHeader readHeader(ConstBytes file) {
  if (isGzip(file)) return parseArrayHeader(gunzipPrefix(file, kMaxArrayHeaderBytes));
  ArrayHeader header = parseArrayHeader(file);
  if (const size_t expected = getExpectedFileBytes(header); file.size() != expected) {
    throw DataLoss("the file is {}: shape {} requires {} bytes, but the file has {}",
                   file.size() < expected ? "truncated" : "too long", formatShape(header.shape),
                   expected, file.size());
  }
  return header;
}

// Replaces the array's storage with a new buffer of `type`, which `fill` populates.
template <typename Fill>
void reallocate(Array& array, DType type, const Fill& fill) {
  Mapping storage = Mapping::anonymous(array.values.count * getElementSize(type));
  fill(storage);
  array.values = {storage.bytes().data(), array.values.count, type};
  array.storage = std::move(storage);
}

void swapBytes(TypedSpan from, Bytes to) {
  visitDType(from.type, [&](auto zero) {
    for (size_t offset = 0; offset < to.size(); offset += sizeof zero) {
      std::reverse_copy(from.data + offset, from.data + offset + sizeof zero, &to[offset]);
    }
  });
}

// Maps each row-major index within one sample to its column-major index.
std::vector<size_t> getColumnMajorIndices(const Shape& sampleShape) {
  std::vector<size_t> positions{0};
  size_t stride = 1;
  for (const size_t extent : sampleShape) {
    std::vector<size_t> expanded;
    for (const size_t position : positions) {
      for (size_t i = 0; i < extent; ++i) expanded.push_back(position + i * stride);
    }
    positions = std::move(expanded);
    stride *= extent;
  }
  return positions;
}

void makeRowMajor(const Array& from, Bytes to) {
  constexpr size_t kRowsPerTile = 64;  // Tiling loads each cache line only once.
  const size_t rows = from.shape.front();
  const std::vector<size_t> columns =
      getColumnMajorIndices({from.shape.begin() + 1, from.shape.end()});
  visitDType(from.values.type, [&](auto zero) {
    for (size_t tile = 0; tile < rows; tile += kRowsPerTile) {
      for (size_t column = 0; column < columns.size(); ++column) {
        for (size_t row = tile; row < std::min(rows, tile + kRowsPerTile); ++row) {
          std::memcpy(&to[(row * columns.size() + column) * sizeof zero],
                      from.values.data + (columns[column] * rows + row) * sizeof zero, sizeof zero);
        }
      }
    }
  });
}

Array decodeArray(Mapping file) {
  const ArrayHeader header = readHeader(file.bytes());
  if (isGzip(file.bytes())) file = gunzip(file.bytes(), getExpectedFileBytes(header));
  const TypedSpan stored(file.bytes().data() + header.dataOffset, countElements(header.shape),
                         header.type);
  Array array{.shape = header.shape, .values = stored, .storage = std::move(file)};
  if (stored.count == 0) return array;

  if (header.bigEndian && getElementSize(header.type) > 1) {
    reallocate(array, header.type, [&](const Mapping& to) { swapBytes(stored, to.bytes()); });
  } else if (header.dataOffset % getElementSize(header.type) != 0) {
    reallocate(array, header.type,
               [&](const Mapping& to) { std::ranges::copy(stored.bytes(), to.bytes().begin()); });
  }
  if (header.columnMajor) {
    reallocate(array, header.type, [&](const Mapping& to) { makeRowMajor(array, to.bytes()); });
  }
  if (header.isFloat16) {
    reallocate(array, DType::F32, [&](const Mapping& to) {
      convertHalfToFloat(array.values.bytes(), to.as<float>());
    });
  }
  return array;
}

}  // namespace

Array readArray(const Path& path) {
  Mapping file = mapFile(path);
  return withContext(path.string(), [&] { return decodeArray(std::move(file)); });
}

Shape readArrayShape(const Path& path) {
  const Mapping file = mapFile(path);
  return withContext(path.string(), [&] { return readHeader(file.bytes()).shape; });
}

}  // namespace lockstep
