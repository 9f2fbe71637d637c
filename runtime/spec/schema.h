#pragma once

#include <string>
#include <vector>

#include "spec/yaml.h"

namespace lockstep {

// JSON pointers to the fields of a document that the schema marks as mutable or as file paths.
struct AnnotatedFields {
  std::vector<std::string> mutableFields;
  std::vector<std::string> files;
};

const Json& getManifestSchema();

// Validates a TrainingJob against the schema and fills in defaults. A null field is treated as
// absent. Throws an InputError that names the first invalid field.
AnnotatedFields applySchema(Json& document);

// Throws InputError if `name` is not a valid job or namespace name.
void checkName(const std::string& name);

// Converts a JSON pointer to a field path, such as "spec.model.layers[1].units".
std::string formatFieldName(const std::string& jsonPointer);

}  // namespace lockstep
