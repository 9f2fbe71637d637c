#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr const char* kVersionKey = "lockstep.checkpoint";
constexpr const char* kChecksumKey = "xxh3";
// A checkpoint without rank tensors (per-rank state) is written as format version 1, so that every
// release can read it.
constexpr std::string_view kVersionWithoutRankTensors = "1";
constexpr std::string_view kVersionWithRankTensors = "2";

TensorMetadata makeCheckpointMetadata(int64_t step, std::span<const TensorDescriptor> descriptors,
                                      std::span<const float> state,
                                      const TensorBytes& rankTensors) {
  const std::string_view version =
      rankTensors.empty() ? kVersionWithoutRankTensors : kVersionWithRankTensors;
  std::vector<TensorDescriptor> sortedDescriptors(descriptors.begin(), descriptors.end());
  std::ranges::sort(sortedDescriptors, {}, &TensorDescriptor::name);
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(version)));
  for (const TensorDescriptor& descriptor : sortedDescriptors)
    checksum.add(std::as_bytes(descriptor.slice(state)));
  for (const auto& [name, bytes] : rankTensors)
    checksum.add(std::as_bytes(std::span(name))).add(bytes);
  return {{kVersionKey, std::string(version)},
          {"step", std::to_string(step)},
          {kChecksumKey, checksum.toHex()}};
}

void checkFormatVersion(const Path& path, const std::string& version) {
  if (version.empty() || version == kVersionWithoutRankTensors ||
      version == kVersionWithRankTensors) {
    return;
  }
  throw InputError(
      "{} has checkpoint format version {}, but this release supports up to version {}; upgrade "
      "Lockstep",
      path.string(), version, kVersionWithRankTensors);
}

// Throws InputError if the checkpoint belongs to a different model. A shape that disagrees with its
// tensor's byte size indicates corruption instead, and is skipped here.
void checkTensorShapes(const Path& path, const SafetensorsFile& file,
                       std::span<const TensorDescriptor> descriptors) {
  for (const TensorDescriptor& descriptor : descriptors) {
    const Shape stored = file.getShape(descriptor.name);
    const double elementCount = std::ranges::fold_left(stored, 1.0, std::multiplies());
    const auto bytes = static_cast<double>(file.getByteCount(descriptor.name));
    if (stored.empty() || stored == descriptor.shape || elementCount * sizeof(float) != bytes)
      continue;
    throw InputError("{} belongs to a different model: tensor {} has shape {}, expected {}",
                     path.filename().string(), descriptor.name, formatShape(stored),
                     formatShape(descriptor.shape));
  }
}

}  // namespace

SafetensorsFile openCheckpoint(const Path& path) {
  if (std::error_code error;
      std::filesystem::status(path, error).type() == std::filesystem::file_type::not_found) {
    throw CorruptCheckpoint(fmt::format("{}: the file does not exist", path.string()));
  }
  Mapping content = mapFile(path);
  try {
    return {path, std::move(content)};
  } catch (const InputError& error) {
    throw CorruptCheckpoint(error.what());
  }
}

void writeCheckpoint(const Path& path, int64_t step, std::span<const TensorDescriptor> descriptors,
                     std::span<const float> state, const TensorBytes& rankTensors) {
  writeSafetensors(path, descriptors, state,
                   makeCheckpointMetadata(step, descriptors, state, rankTensors), rankTensors);
}

void readCheckpoint(const Path& path, int64_t step, std::span<const TensorDescriptor> descriptors,
                    std::span<float> state) {
  SafetensorsFile file = openCheckpoint(path);
  const TensorBytes rankTensors = file.extractTensors(kRankTensorPrefix);
  TensorMetadata stored = file.metadata();
  try {
    file.readInto(descriptors, state);
  } catch (const InputError& error) {
    checkFormatVersion(path, stored[kVersionKey]);
    checkTensorShapes(path, file, descriptors);
    throw CorruptCheckpoint(error.what());
  }
  const TensorMetadata expected = makeCheckpointMetadata(step, descriptors, state, rankTensors);
  if (stored == expected) return;
  // The checksum includes the format version. If the checksums match, a different stored version
  // means a corrupt file, not a later release.
  if (stored[kChecksumKey] != expected.at(kChecksumKey)) {
    checkFormatVersion(path, stored[kVersionKey]);
  }
  throw CorruptCheckpoint(
      fmt::format("{}: the stored checksum or step does not match", path.string()));
}

}  // namespace lockstep
