#pragma once

#include <optional>
#include <string>
#include <type_traits>

#include <nlohmann/json.hpp>

#include "base/untrusted_json.h"

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) { to = from ? json(*from) : json(); }
  static void from_json(const json& from, std::optional<T>& to) {
    to = from.is_null() ? std::nullopt : std::optional<T>(from.get<T>());
  }
};

// Defines to_json and from_json for `Type`. Each further argument binds a JSON key to a field of
// `self`, so renaming a field cannot change a stored or wire format:
//
//   LOCKSTEP_JSON_FIELDS(ValidationMetrics,
//       requiredKey("samples", self.sampleCount), optionalKey("loss", self.loss))
//
// from_json ignores unknown keys, and throws a Json::exception if a required key is missing. A key
// that is added to a released format must be optional, so that older data can still be read.
#define LOCKSTEP_JSON_FIELDS(Type, ...)                           \
  inline void to_json(nlohmann::json& json, const Type& self) {   \
    ::lockstep::writeJsonFields(json, __VA_ARGS__);               \
  }                                                               \
  inline void from_json(const nlohmann::json& json, Type& self) { \
    ::lockstep::readJsonFields(json, #Type, __VA_ARGS__);         \
  }

namespace lockstep {

using Json = nlohmann::json;

template <typename T>
struct JsonField {
  const char* key;
  T& value;
  bool isRequired;
};

// Binds a key that is always written and must be present when reading.
template <typename T>
JsonField<T> requiredKey(const char* key, T& value) {
  static_assert(!requires { value.has_value(); }, "a std::optional field needs optionalKey");
  return {key, value, true};
}

// Binds a key that may be missing when reading, in which case the field keeps its value. An empty
// std::optional is not written.
template <typename T>
JsonField<T> optionalKey(const char* key, T& value) {
  return {key, value, false};
}

template <typename T>
void writeJsonField(Json& object, JsonField<const T> field) {
  if (Json value = field.value; !value.is_null()) object[field.key] = std::move(value);
}

template <typename T>
void readJsonField(const Json& object, const char* typeName, JsonField<T> field) {
  if (const auto found = object.find(field.key); found != object.end()) {
    readJson(*found, field.value);
  } else if (field.isRequired) {
    throw Json::out_of_range::create(
        403, std::string("required key '") + field.key + "' of " + typeName + " is missing",
        nullptr);
  }
}

template <typename... Fields>
void writeJsonFields(Json& object, Fields... fields) {
  object = Json::object();
  (writeJsonField(object, fields), ...);
}

template <typename... Fields>
void readJsonFields(const Json& object, const char* typeName, Fields... fields) {
  (readJsonField(object, typeName, fields), ...);
}

// Serializes `value`. Invalid UTF-8, which a file name may contain, is replaced with U+FFFD.
inline std::string toJsonString(const nlohmann::json& value, int indent = -1) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lockstep
