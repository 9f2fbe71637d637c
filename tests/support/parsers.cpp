#include "support/parsers.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "data/csv_encoder.h"
#include "formats/array.h"
#include "protocol/messages.h"
#include "spec/env_expansion.h"
#include "spec/launcher_validation.h"
#include "spec/manifest.h"
#include "support/temporary_directory.h"
#include "train/predictor.h"

namespace lockstep {
namespace {

void parseArray(const Path& file) {
  // A small gzipped input can expand to a huge valid array, so skip those.
  if (countElements(readArrayShape(file)) > 1'000'000) return;
  const Array array = readArray(file);
  ensure(array.values.count == countElements(array.shape),
         "an array's element count must match its shape");
  // Copy every byte, so that AddressSanitizer detects an out-of-bounds view.
  std::ignore = std::vector(array.values.bytes().begin(), array.values.bytes().end());
}

void parseCheckpoint(const Path& file) try {
  const std::array<TensorDescriptor, 2> descriptors{{{"0.weight", {2, 3}}, {"0.bias", {2}, 6}}};
  std::array<float, 8> state{};
  SafetensorsFile(file).readInto(descriptors, state);
  readCheckpoint(file, 1, descriptors, state);
} catch (const CorruptCheckpoint&) {
  // The input is valid safetensors, although it is not a valid checkpoint.
}

void parseCsv(const Path& file) {
  const auto [encoding, samples] = fitEncoder(file, {.label = "label",
                                                     .categorical = {"kind"},
                                                     .missing = MissingValuePolicy::Mean,
                                                     .usesOffsets = true});
  readCsv(file, encoding, {"label", samples.offsets});
  readCsv(file, encoding, {.textColumns = std::array{std::string("kind")}});
}

void parseManifest(const std::string& text) {
  const Manifest manifest = Manifest::parse(text, "/data");
  ensure(!manifest.applyPatch("{}").findImmutableDifference(manifest),
         "an empty patch must not change a manifest");
}

void parseShellScript(const std::string& script) {
  for (const LauncherCall& call : findLauncherCalls({"sh", "-c", script})) {
    ensure(call.location.end <= script.size(), "a launcher must lie within its script");
    checkLauncherCall(call, {});
  }
  expandReferences(script, {{"A", "value"}});
}

void parseMessage(const std::string& text) {
  decode<Heartbeat>(encode(decode<Heartbeat>(text)));
  decode<JoinRequest>(encode(decode<JoinRequest>(text)));
  decode<ModelWritten>(encode(decode<ModelWritten>(text)));
  decode<PodReport>(encode(decode<PodReport>(text)));
  decode<StoreRequest>(encode(decode<StoreRequest>(text)));
}

}  // namespace

bool parseByFirstByte(std::string_view input) try {
  static const TemporaryDirectory directory;
  if (input.empty()) return false;
  const std::string text(input.substr(1));
  // clang-format off
  switch (input.front()) {
    case 'a': parseArray(directory.write("input", text)); break;
    case 'c': parseCheckpoint(directory.write("input", text)); break;
    case 'p': Predictor{directory.write("input", text)}; break;
    case 't': parseCsv(directory.write("input", text)); break;
    case 'y': parseManifest(text); break;
    case 's': parseShellScript(text); break;
    case 'm': parseMessage(text); break;
    default: return false;
  }
  // clang-format on
  return true;
} catch (const InputError&) {
  return false;
}

}  // namespace lockstep
