#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/typed_span.h"

namespace lockstep {

// The name, shape and offset of a tensor in a flat buffer of floats.
struct TensorDescriptor {
  std::string name;
  Shape shape;
  size_t offset = 0;

  template <typename Float>
  std::span<Float> slice(std::span<Float> flat) const {
    return flat.subspan(offset, countElements(shape));
  }
};

using TensorMetadata = std::map<std::string, std::string>;
// The bytes of one-dimensional F32 tensors, by name.
using TensorBytes = std::map<std::string, ConstBytes>;

// Writes the tensors that `descriptors` locate in `flat`, and then `extraTensors`, as F32, and
// calls fsync. On failure, the file is removed.
void writeSafetensors(const Path& path, std::span<const TensorDescriptor> descriptors,
                      std::span<const float> flat, const TensorMetadata& metadata,
                      const TensorBytes& extraTensors = {});

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const Path& path) : SafetensorsFile(path, mapFile(path)) {}
  // Parses `content`. `path` is used only in error messages.
  SafetensorsFile(const Path& path, Mapping content);

  const TensorMetadata& metadata() const { return metadata_; }
  // Returns an empty shape if there is no such tensor.
  Shape getShape(const std::string& name) const;
  size_t getByteCount(const std::string& name) const {
    return tensors_.contains(name) ? tensors_.at(name).bytes.size() : 0;
  }

  // Renames the tensors in memory; the file is unchanged. An empty new name drops the tensor.
  void rename(const std::function<std::string(const std::string&)>& newName);
  // Drops the tensors whose names start with `prefix`, and returns views of their bytes, which are
  // valid for the lifetime of this object.
  TensorBytes extractTensors(std::string_view prefix);
  // Drops the tied tensor `copy`, or renames it to `original` if that is absent. Throws InputError
  // if both exist and differ.
  void mergeTiedWeights(const std::string& copy, const std::string& original);

  // Throws unless the file has exactly the tensors in `descriptors`, with the same shapes and a
  // float dtype.
  void checkMatches(std::span<const TensorDescriptor> descriptors) const;
  void readInto(std::span<const TensorDescriptor> descriptors, std::span<float> flat) const;

 private:
  struct Tensor {
    std::string type;
    Shape shape;
    ConstBytes bytes;
  };

  void parseHeader();

  std::string name_;
  Mapping file_;
  std::map<std::string, Tensor> tensors_;
  TensorMetadata metadata_;
};

}  // namespace lockstep
