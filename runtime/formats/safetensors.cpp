#include "formats/safetensors.h"

#include <algorithm>
#include <cstring>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/untrusted_json.h"
#include "formats/half_precision.h"

namespace lockstep {
namespace {

constexpr size_t kMaxSafetensorsHeaderBytes = 16'000'000;
constexpr const char* kMetadataKey = "__metadata__";

void copyFloats(ConstBytes from, std::span<float> to) {
  std::memcpy(to.data(), from.data(), from.size());
}

void convertDoublesToFloat(ConstBytes from, std::span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    double value = 0;
    std::memcpy(&value, &from[i * sizeof value], sizeof value);
    to[i] = static_cast<float>(value);
  }
}

struct FloatType {
  size_t bytes;
  void (*read)(ConstBytes from, std::span<float> to);
};

const std::map<std::string, FloatType> kFloatTypes{{"F32", {4, copyFloats}},
                                                   {"F64", {8, convertDoublesToFloat}},
                                                   {"F16", {2, convertHalfToFloat}},
                                                   {"BF16", {2, convertBFloat16ToFloat}}};

std::string makeSafetensorsHeader(std::span<const TensorDescriptor> descriptors,
                                  const TensorMetadata& metadata, const TensorBytes& extraTensors) {
  nlohmann::json header{{kMetadataKey, metadata}};
  size_t begin = 0;
  const auto addTensor = [&](const std::string& name, const Shape& shape) {
    const size_t end = begin + countElements(shape) * sizeof(float);
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {begin, end}}};
    begin = end;
  };
  for (const TensorDescriptor& descriptor : descriptors)
    addTensor(descriptor.name, descriptor.shape);
  for (const auto& [name, bytes] : extraTensors) addTensor(name, {bytes.size() / sizeof(float)});
  std::string text = header.dump();
  text.resize(roundUp(text.size(), sizeof(uint64_t)), ' ');
  return text;
}

}  // namespace

void writeSafetensors(const Path& path, std::span<const TensorDescriptor> descriptors,
                      std::span<const float> flat, const TensorMetadata& metadata,
                      const TensorBytes& extraTensors) {
  const std::string header = makeSafetensorsHeader(descriptors, metadata, extraTensors);
  const uint64_t headerBytes = header.size();
  OutputFile file(path);
  try {
    file.write(std::as_bytes(std::span(&headerBytes, 1)));
    file.write(header);
    for (const TensorDescriptor& descriptor : descriptors)
      file.write(std::as_bytes(descriptor.slice(flat)));
    for (const auto& [name, bytes] : extraTensors) file.write(bytes);
    file.sync();
  } catch (const InputError&) {
    std::error_code ignored;
    std::filesystem::remove(path, ignored);
    throw;
  }
}

SafetensorsFile::SafetensorsFile(const Path& path, Mapping content)
    : name_(path.string()), file_(std::move(content)) {
  try {
    parseHeader();
  } catch (const nlohmann::json::exception&) {
    throw DataLoss("{}: the safetensors header is corrupt", name_);
  }
}

void SafetensorsFile::parseHeader() {
  ConstBytes remaining = file_.bytes();
  uint64_t headerBytes = UINT64_MAX;
  if (remaining.size() >= sizeof headerBytes)
    std::memcpy(&headerBytes, remaining.data(), sizeof headerBytes);
  if (headerBytes > kMaxSafetensorsHeaderBytes)
    throw InputError("{}: not a safetensors file", name_);
  remaining = remaining.subspan(sizeof headerBytes);
  if (headerBytes > remaining.size()) throw DataLoss("{}: the file is truncated", name_);
  const auto* text = reinterpret_cast<const char*>(remaining.data());
  const auto header = parseWithDepthLimit({text, headerBytes});
  remaining = remaining.subspan(headerBytes);

  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name == kMetadataKey) {
      entry.get_to(metadata_);
      continue;
    }
    checkFitsType<std::vector<Shape>>(entry);
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<size_t, size_t>>();
    if (begin > end || end > remaining.size()) {
      throw DataLoss("{}: the file is truncated within tensor {}", name_, name);
    }
    tensors_[name] = {entry.at("dtype"), entry.at("shape"), remaining.subspan(begin, end - begin)};
  }
}

Shape SafetensorsFile::getShape(const std::string& name) const {
  return tensors_.contains(name) ? tensors_.at(name).shape : Shape();
}

void SafetensorsFile::rename(const std::function<std::string(const std::string&)>& newName) {
  for (auto& [name, tensor] : std::exchange(tensors_, {})) {
    const std::string renamed = newName(name);
    if (!renamed.empty() && !tensors_.emplace(renamed, std::move(tensor)).second) {
      throw InputError("{}: tensor {} is stored under two names", name_, renamed);
    }
  }
}

TensorBytes SafetensorsFile::extractTensors(std::string_view prefix) {
  TensorBytes extracted;
  for (const auto& [name, tensor] : tensors_) {
    if (name.starts_with(prefix)) extracted[name] = tensor.bytes;
  }
  for (const auto& [name, bytes] : extracted) tensors_.erase(name);
  return extracted;
}

void SafetensorsFile::mergeTiedWeights(const std::string& copy, const std::string& original) {
  if (!tensors_.contains(copy)) return;
  const Tensor& retained = tensors_.try_emplace(original, tensors_.at(copy)).first->second;
  if (!std::ranges::equal(retained.bytes, tensors_.at(copy).bytes)) {
    throw InputError("{}: tensor {} differs from {}, but the model ties these weights", name_, copy,
                     original);
  }
  tensors_.erase(copy);
}

void SafetensorsFile::checkMatches(std::span<const TensorDescriptor> descriptors) const {
  for (const TensorDescriptor& descriptor : descriptors) {
    const auto found = tensors_.find(descriptor.name);
    if (found == tensors_.end()) {
      throw InputError("{}: missing tensor {}, expected with shape {}", name_, descriptor.name,
                       formatShape(descriptor.shape));
    }
    const Tensor& tensor = found->second;
    if (tensor.shape != descriptor.shape) {
      throw InputError("{}: tensor {} has shape {}, expected {}", name_, descriptor.name,
                       formatShape(tensor.shape), formatShape(descriptor.shape));
    }
    const auto type = kFloatTypes.find(tensor.type);
    if (type == kFloatTypes.end()) {
      throw InputError("{}: tensor {} has dtype {}, expected F32, F64, F16 or BF16", name_,
                       descriptor.name, tensor.type);
    }
    if (tensor.bytes.size() != countElements(descriptor.shape) * type->second.bytes) {
      throw DataLoss("{}: tensor {} has {} bytes, which does not match its shape {}", name_,
                     descriptor.name, tensor.bytes.size(), formatShape(descriptor.shape));
    }
  }
  for (const auto& [name, tensor] : tensors_) {
    if (std::ranges::find(descriptors, name, &TensorDescriptor::name) == descriptors.end()) {
      throw InputError("{}: unexpected tensor {}, which is not a parameter of the model", name_,
                       name);
    }
  }
}

void SafetensorsFile::readInto(std::span<const TensorDescriptor> descriptors,
                               std::span<float> flat) const {
  checkMatches(descriptors);
  for (const TensorDescriptor& descriptor : descriptors) {
    const Tensor& tensor = tensors_.at(descriptor.name);
    kFloatTypes.at(tensor.type).read(tensor.bytes, descriptor.slice(flat));
  }
}

}  // namespace lockstep
