#include "spec/manifest.h"

#include <algorithm>

#include "base/error.h"
#include "spec/launcher_validation.h"
#include "spec/presets.h"
#include "spec/spec_json.h"
#include "spec/spec_validation.h"

namespace lockstep {
namespace {

using Pointer = Json::json_pointer;

// Like file paths, these fields cannot be patched, but are ignored when deciding whether two
// manifests describe the same training run.
constexpr std::array kLocationFields{"/spec/device", "/spec/data/claim", "/spec/output",
                                     "/spec/resumeFrom", "/spec/workingDir"};

// Returns the field or array element of `parent` that `part` names.
Json& getChild(Json& parent, const std::string& part) {
  if (parent.is_array()) {
    for (size_t i = 0; i < parent.size(); ++i) {
      if (part == std::to_string(i)) return parent[i];
    }
    throw InputError("a list of {} items has no item '{}'", parent.size(), part);
  }
  if (!parent.is_object() && !parent.is_null())
    throw InputError("cannot set '{}' inside a scalar value", part);
  return parent[part];
}

void applySetting(Json& document, const std::string& setting) {
  const size_t equals = setting.find('=');
  if (equals == std::string::npos || equals == 0) throw InputError("expected PATH=VALUE");
  std::string path = setting.substr(0, equals);
  if (!path.starts_with("spec.")) path.insert(0, "spec.");
  Json* field = &document;
  std::string fieldPath;
  for (size_t offset = 0; (offset = path.find_first_not_of(".[]", offset)) != std::string::npos;) {
    const size_t end = path.find_first_of(".[]", offset);
    const std::string part = path.substr(offset, end - offset);
    fieldPath += field->is_array() ? "[]" : "." + part;
    field = &getChild(*field, part);
    offset = end;
  }
  *field = parseYaml(setting.substr(equals + 1), fieldPath);
}

// `epochs` and `steps` are mutually exclusive, so setting one removes the other.
void resolveTrainingLength(const Json& before, Json& after) {
  const Pointer epochs("/spec/training/epochs");
  const Pointer steps("/spec/training/steps");
  if (!after.contains(epochs) || !after.contains(steps)) return;
  if (before.contains(epochs) != before.contains(steps)) {
    after[before.contains(epochs) ? epochs : steps] = nullptr;
  }
}

// Applies the schema, and the rules that it cannot express: which fields are required without
// spec.command, and which are forbidden with it.
AnnotatedFields applySchemaForJobType(Json& document) {
  constexpr std::array kDefaultedNativeFields{"/spec/loss", "/spec/optimizer",
                                              "/spec/pipelineStages"};
  constexpr std::array kRequired{"/spec/model", "/spec/data", "/spec/data/train", "/spec/training"};
  const Json original = document;
  const auto rejectIfPresent = [&](const std::string& field) {
    if (!original.contains(Pointer(field)) || original[Pointer(field)].is_null()) return;
    throw InputError("{}: cannot be set together with spec.command", formatFieldName(field));
  };
  // Reject model and training before applySchema, which would report their missing subfields.
  if (const Pointer command("/spec/command");
      original.contains(command) && original[command].is_array()) {
    for (const char* field : {"/spec/model", "/spec/training"}) rejectIfPresent(field);
  }
  AnnotatedFields annotated = applySchema(document);
  Json& spec = document["spec"];
  if (!spec.contains("command")) {
    for (const char* field : kRequired) {
      if (!document.contains(Pointer(field)))
        throw InputError("{}: is required", formatFieldName(field));
    }
    spec.emplace("minReplicas", 1);
    annotated.mutableFields.emplace_back("/spec/minReplicas");
    return annotated;
  }

  std::vector<std::string> forbiddenFields{"/spec/model", "/spec/training"};
  forbiddenFields.append_range(kDefaultedNativeFields);
  const Json data = spec.value("data", Json::object());
  for (const auto& field : data.items()) {
    if (field.key() != "claim") forbiddenFields.push_back("/spec/data/" + field.key());
  }
  for (const std::string& field : forbiddenFields) {
    rejectIfPresent(field);
    const Pointer pointer(field);
    document[pointer.parent_pointer()].erase(pointer.back());
  }
  return annotated;
}

// Gives an empty value to each entry of spec.env that has neither value nor valueFrom.
void completeEnv(Json& spec) {
  if (!spec.contains("env")) return;
  for (Json& entry : spec["env"]) {
    if (!entry.contains("valueFrom")) {
      entry.emplace("value", "");
    } else if (entry.contains("value")) {
      throw InputError("spec.env: {} has both value and valueFrom; expected one of them",
                       entry["name"].get<std::string>());
    }
  }
}

}  // namespace

Manifest::Manifest(Json document, const Path& baseDirectory)
    : isCodecDefaulted_(applyPreset(document)), annotatedFields_(applySchemaForJobType(document)) {
  if (Json& spec = document["spec"]; spec.contains("command") && !baseDirectory.empty()) {
    spec["workingDir"] =
        (baseDirectory / spec.value("workingDir", ".")).lexically_normal().string();
  }
  for (const std::string& field : annotatedFields_.files) {
    Json& value = document[Pointer(field)];
    const Path path = baseDirectory / value.get<std::string>();
    if (path.is_relative())
      throw InputError("{}: must be an absolute path", formatFieldName(field));
    if (path.native().contains('\0')) {
      throw InputError("{}: a path cannot contain a NUL character", formatFieldName(field));
    }
    value = path.string();
  }
  completeEnv(document["spec"]);
  name_ = document["metadata"]["name"];
  spec_ = document["spec"];
  if (spec_.minReplicas == 0) spec_.minReplicas = spec_.replicas;
  // The coordinator treats the entire run of a command as one epoch.
  if (spec_.isCommand()) spec_.training.epochs = 1;
  checkCrossFieldConstraints(spec_);
  // Store the default microBatchSize, so that per-worker memory does not grow on a scale-down.
  isMicroBatchDefaulted_ = spec_.training.microBatchSize == 0 && !spec_.isCommand();
  if (isMicroBatchDefaulted_) {
    spec_.training.microBatchSize = computeDefaultMicroBatchSize(spec_);
    document["spec"]["training"]["microBatchSize"] = spec_.training.microBatchSize;
    annotatedFields_.mutableFields.emplace_back("/spec/training/microBatchSize");
  }
  document_ = std::make_shared<const Json>(std::move(document));
}

Manifest Manifest::parse(const std::string& text, const Path& baseDirectory,
                         const std::vector<std::string>& settings) {
  if (text.size() > kMaxBytes) {
    throw InputError("the manifest has {} bytes, which is over the limit of {} bytes", text.size(),
                     kMaxBytes);
  }
  Json document = parseYaml(text);
  if (document.is_null()) throw InputError("the manifest is empty");
  for (const std::string& setting : settings) {
    const Json before = document;
    withContext("--set " + setting, [&] { applySetting(document, setting); });
    resolveTrainingLength(before, document);
  }
  return {std::move(document), baseDirectory};
}

Manifest Manifest::load(const Path& file, const std::vector<std::string>& settings,
                        const Path& baseDirectory) {
  const std::string text = readText(file, kMaxBytes);
  return withContext(file.string(), [&] {
    Manifest manifest = parse(
        text, baseDirectory.empty() ? std::filesystem::absolute(file).parent_path() : baseDirectory,
        settings);
    checkLaunchers(manifest.spec());
    return manifest;
  });
}

Json Manifest::completePatch(const std::string& mergePatch) {
  Json patch = parseYaml(mergePatch);
  for (const auto& [field, other] : {std::pair{"epochs", "steps"}, {"steps", "epochs"}}) {
    const Pointer training("/spec/training");
    if (patch.contains(training / field) && !patch[training / field].is_null() &&
        !patch.contains(training / other)) {
      patch[training / other] = nullptr;
    }
  }
  return patch;
}

Manifest Manifest::applyPatch(const std::string& mergePatch) const {
  Json changed = document();
  changed.merge_patch(completePatch(mergePatch));
  Manifest result(std::move(changed), {});
  std::optional<std::string> changedField = findImmutableDifference(result);
  if (result.name_ != name_) changedField = "metadata.name";
  if (result.namespaceName() != namespaceName()) changedField = "metadata.namespace";
  for (const auto& [field, path] : files()) {
    if (!changedField && result.files().at(field) != path) changedField = field;
  }
  for (const char* field : kLocationFields) {
    if (document().value(Pointer(field), Json()) != result.document().value(Pointer(field), Json()))
      changedField = formatFieldName(field);
  }
  if (changedField) throw InputError("{}: is immutable and cannot be changed", *changedField);
  const auto getLaunchFields = [](const JobSpec& spec) {
    return std::tie(spec.replicas, spec.minReplicas, spec.launch);
  };
  if (getLaunchFields(result.spec_) != getLaunchFields(spec_)) checkLaunchers(result.spec_);
  return result;
}

Manifest Manifest::withResumedSettings(size_t storedMicroBatchSize,
                                       const std::string& storedCodec) const {
  Json resumed = document();
  if (isMicroBatchDefaulted_) resumed["spec"]["training"]["microBatchSize"] = storedMicroBatchSize;
  if (isCodecDefaulted_) resumed["spec"]["sync"]["compression"]["method"] = storedCodec;
  return {std::move(resumed), {}};
}

Manifest Manifest::withNamespace(const std::string& requested) const {
  Json updated = document();
  if (updated["metadata"].value("namespace", requested) != requested) {
    throw InputError("metadata.namespace: is {}, but the request is for {}", namespaceName(),
                     requested);
  }
  updated["metadata"]["namespace"] = requested;
  return {std::move(updated), {}};
}

std::string Manifest::namespaceName() const {
  return document().at("metadata").value("namespace", kDefaultNamespace);
}

std::map<std::string, Path> Manifest::files() const {
  std::map<std::string, Path> paths;
  for (const std::string& field : annotatedFields_.files) {
    paths[formatFieldName(field)] = document().at(Pointer(field)).get<std::string>();
  }
  return paths;
}

Json Manifest::getImmutableFields() const {
  Json fields{{"spec", document().at("spec")}};
  for (const std::string& field : annotatedFields_.files) fields[Pointer(field)] = "a file";
  std::vector<std::string> excluded = annotatedFields_.mutableFields;
  excluded.insert(excluded.end(), kLocationFields.begin(), kLocationFields.end());
  for (const std::string& field : excluded) {
    const Pointer pointer(field);
    if (fields.contains(pointer)) fields[pointer.parent_pointer()].erase(pointer.back());
  }
  if (fields["spec"].value("data", Json()).empty()) fields["spec"].erase("data");
  if (spec_.training.reproducible) {
    fields["spec"]["training"]["microBatchSize"] = spec_.training.microBatchSize;
  }
  return fields;
}

std::optional<std::string> Manifest::findImmutableDifference(const Manifest& other) const {
  const Json changes = Json::diff(getImmutableFields(), other.getImmutableFields());
  if (changes.empty()) return std::nullopt;
  const std::string pointer = changes.front().at("path");
  // JSON Patch uses "-" as the index of an appended element.
  return formatFieldName(pointer.ends_with("/-") ? pointer.substr(0, pointer.size() - 2) : pointer);
}

}  // namespace lockstep
