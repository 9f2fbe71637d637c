#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

namespace lockstep {

using Json = nlohmann::json;

// Parses one YAML or JSON document. Throws an InputError with the line number for a syntax error, a
// duplicate key, or a document that exceeds the nesting or size limits.
// The items of spec.command and the values of spec.env keep their text, even if it is a number or a
// boolean. If `text` is the value of one manifest field, `fieldPath` is that field's path, such as
// ".spec.env[].value", so that this rule applies to it. It is empty for a whole manifest.
Json parseYaml(const std::string& text, const std::string& fieldPath = "");

}  // namespace lockstep
