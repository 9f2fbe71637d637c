#include "spec/schema.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "spec/schema_validator.h"

namespace lockstep {
namespace {

using Pointer = Json::json_pointer;

const Json& resolveRef(const Json& schema) {
  if (!schema.contains("$ref")) return schema;
  return getManifestSchema().at(Pointer(schema["$ref"].get<std::string>().substr(1)));
}

size_t computeEditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::ranges::iota(row, 0);
  for (const unsigned char character : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced =
          diagonal + (std::tolower(character) == std::tolower(b[j - 1]) ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string truncateJson(const Json& value) {
  constexpr size_t kMaxLength = 60;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

// Describes the values that `schema` accepts, for an error message.
std::string describeConstraint(const Json& schema) {
  if (schema.contains("description")) return schema["description"];
  if (schema.contains("enum")) {
    const std::vector<std::string> choices = schema["enum"];
    return fmt::format("{}{}", choices.size() > 1 ? "one of " : "", fmt::join(choices, ", "));
  }
  const std::string type = schema.at("type");
  if (type == "boolean") return "true or false";
  if (type == "string") return "a quoted string";
  if (type == "object") return "a map of fields";
  if (type == "array") {
    const size_t minItems = schema.at("minItems");
    const size_t maxItems = schema.at("maxItems");
    return minItems == maxItems ? fmt::format("a list of {} items", maxItems)
                                : fmt::format("a list of {} to {} items", minItems, maxItems);
  }
  std::string constraint = type == "integer" ? "an integer" : "a number";
  for (const auto& [keyword, words] : {std::pair{"minimum", "at least"},
                                       {"exclusiveMinimum", "above"},
                                       {"maximum", "at most"},
                                       {"exclusiveMaximum", "below"}}) {
    if (schema.contains(keyword))
      constraint += fmt::format(", {} {}", words, schema[keyword].dump());
  }
  return constraint;
}

// Validates a document recursively. valijson checks each value, and this class writes the messages.
class SchemaVisitor {
 public:
  void visit(Json& value, const Json& reference, const Pointer& pointer) {
    const Json& schema = resolveRef(reference);
    const std::string type = schema.value("type", "");
    if (schema.contains("x-mutable")) annotated.mutableFields.push_back(pointer.to_string());
    if (schema.contains("x-file")) annotated.files.push_back(pointer.to_string());
    if (type == "integer" && value.is_number_float()) convertToInteger(value);
    if (!validateShallow(value, schema)) {
      fail(pointer,
           fmt::format("must be {}, not {}", describeConstraint(schema), truncateJson(value)));
    }
    if (type == "object") visitObject(value, schema, pointer);
    if (type == "array") {
      for (size_t i = 0; i < value.size(); ++i) visit(value[i], schema.at("items"), pointer / i);
    }
  }

  AnnotatedFields annotated;

 private:
  [[noreturn]] static void fail(const Pointer& pointer, const std::string& message) {
    throw InputError(
        "{}: {}", pointer.empty() ? "the manifest" : formatFieldName(pointer.to_string()), message);
  }

  // Converts an integral float, so that 1e3 is accepted as an integer.
  static void convertToInteger(Json& value) {
    const double real = value;
    if (real == std::trunc(real) && std::abs(real) <= 0x1p53) value = static_cast<int64_t>(real);
  }

  static void rejectUnknownFields(const Json& value, const Json& schema, const Pointer& pointer,
                                  const std::string& context) {
    std::vector<std::string> known;
    for (const auto& property : schema.at("properties").items()) known.push_back(property.key());
    for (const auto& field : value.items()) {
      const std::string& name = field.key();
      if (schema["properties"].contains(name)) continue;
      const auto nearest = std::ranges::min_element(known, {}, [&](const std::string& candidate) {
        return computeEditDistance(name, candidate) * 100 / std::max(name.size(), candidate.size());
      });
      fail(pointer / name, fmt::format("unknown field{}; did you mean '{}'? Valid fields: {}",
                                       context, *nearest, fmt::join(known, ", ")));
    }
  }

  void visitObject(Json& value, const Json& schema, const Pointer& pointer) {
    if (schema.contains("oneOf")) return visitOneOf(value, schema, pointer);
    if (schema.contains("properties")) {
      rejectUnknownFields(value, schema, pointer, "");
      return visitFields(value, schema, pointer);
    }
    if (!schema.contains("additionalProperties")) return;  // Kubernetes validates the content.
    for (const auto& entry : value.items()) {
      visit(entry.value(), schema["additionalProperties"], pointer / entry.key());
    }
  }

  void visitOneOf(Json& value, const Json& schema, const Pointer& pointer) {
    visitFields(value, schema, pointer);
    for (const Json& branch : schema["oneOf"]) {
      if (!validateShallow(value["type"], branch["properties"]["type"])) continue;
      rejectUnknownFields(value, branch, pointer, " for " + value["type"].get<std::string>());
      visitFields(value, branch, pointer);
    }
  }

  void visitFields(Json& value, const Json& schema, const Pointer& pointer) {
    const Json required = schema.value("required", Json::array());
    for (const auto& property : schema.at("properties").items()) {
      const std::string& name = property.key();
      if (value[name].is_null())
        value[name] = resolveRef(property.value()).value("default", Json());
      if (!value[name].is_null()) {
        visit(value[name], property.value(), pointer / name);
        continue;
      }
      value.erase(name);
      if (std::count(required.begin(), required.end(), name) > 0)
        fail(pointer / name, "is required");
    }
  }
};

}  // namespace

const Json& getManifestSchema() {
  static const Json schema = Json::parse(
#include "embedded/training-job.schema.json.inc"
  );
  return schema;
}

AnnotatedFields applySchema(Json& document) {
  SchemaVisitor visitor;
  visitor.visit(document, getManifestSchema(), Pointer());
  return visitor.annotated;
}

void checkName(const std::string& name) {
  const Json& schema = getManifestSchema().at("definitions").at("name");
  if (!validateShallow(name, schema)) throw InputError("must be {}", describeConstraint(schema));
}

std::string formatFieldName(const std::string& jsonPointer) {
  std::string name;
  for (Pointer remaining(jsonPointer); !remaining.empty(); remaining.pop_back()) {
    const std::string& part = remaining.back();
    const bool isIndex = !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
    name.insert(0, isIndex ? "[" + part + "]" : "." + part);
  }
  return name.starts_with('.') ? name.substr(1) : name;
}

}  // namespace lockstep
