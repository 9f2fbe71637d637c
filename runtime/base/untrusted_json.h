#pragma once

#include <cmath>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace lockstep {

// Parses untrusted JSON, and throws a Json::exception if it is invalid or nested too deeply. The
// limit is needed because nlohmann/json allocates about 70 bytes for each open bracket, and because
// its recursive copying and serialization could overflow the stack.
inline nlohmann::json parseWithDepthLimit(std::string_view text) {
  constexpr int kMaxDepth = 64;
  int depth = 0;
  bool isInString = false;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const char character = text[offset];
    if (character == '\\') ++offset;
    if (character == '"') isInString = !isInString;
    if (isInString) continue;
    if (character == ']' || character == '}') --depth;
    if ((character == '[' || character == '{') && ++depth > kMaxDepth) {
      throw nlohmann::json::other_error::create(
          500, "JSON is nested more than " + std::to_string(kMaxDepth) + " levels deep", nullptr);
    }
  }
  return nlohmann::json::parse(text);
}

// Throws if a floating-point number in `value` is out of range for the integer type that T stores.
// nlohmann/json would cast it unchecked, which is undefined behavior.
template <typename T>
void checkFitsType(const nlohmann::json& value) {
  if constexpr (std::is_integral_v<T>) {
    const double number = value.is_number_float() ? value.get<double>() : 0;
    if (number < static_cast<double>(std::numeric_limits<T>::min()) ||
        number >= std::ldexp(1.0, std::numeric_limits<T>::digits)) {
      throw nlohmann::json::other_error::create(
          500, "number " + value.dump() + " is out of range for an integer", nullptr);
    }
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (const nlohmann::json& item : value) checkFitsType<typename T::mapped_type>(item);
  } else if constexpr (requires { typename T::value_type; } && !std::is_same_v<T, nlohmann::json>) {
    // Iterating over a scalar yields the scalar itself, which covers std::optional.
    for (const nlohmann::json& item : value) checkFitsType<typename T::value_type>(item);
  }
}

template <typename T>
void readJson(const nlohmann::json& from, T& to) {
  checkFitsType<T>(from);
  from.get_to(to);
}

}  // namespace lockstep
