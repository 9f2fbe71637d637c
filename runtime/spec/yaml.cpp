#include "spec/yaml.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <sstream>

#include <nlohmann/json.hpp>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include "base/error.h"

namespace lockstep {
namespace {

// These limits apply after alias expansion, so a short document cannot expand without bound.
constexpr size_t kMaxValues = 100'000;
constexpr size_t kMaxTextBytes = 4'000'000;
constexpr int kMaxYamlDepth = 32;

template <typename Number>
std::optional<Number> parseEntireString(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

Json convertPlainScalar(const YAML::Node& node) {
  std::string_view text = node.Scalar();
  // Parse YAML 1.1 booleans as kubectl does, except that "y" and "n" remain strings.
  if (bool boolean = false; text.size() > 1 && YAML::convert<bool>::decode(node, boolean))
    return boolean;
  if (text.starts_with('+')) text.remove_prefix(1);
  if (const auto integer = parseEntireString<int64_t>(text)) return *integer;
  if (const auto large = parseEntireString<uint64_t>(text)) return *large;
  if (const auto real = parseEntireString<double>(text); real && std::isfinite(*real)) return *real;
  return node.Scalar();
}

bool isVerbatimField(std::string_view fieldPath) {
  return fieldPath == ".spec.command[]" || fieldPath == ".spec.env[].value";
}

class YamlToJsonConverter {
 public:
  Json convert(const YAML::Node& node, const std::string& fieldPath, int depth = 0) {
    if (depth > kMaxYamlDepth) fail(node, fmt::format("nested more than {} deep", kMaxYamlDepth));
    if (++valueCount_ > kMaxValues) fail(node, fmt::format("more than {} values", kMaxValues));
    if (node.IsScalar()) {
      const bool isText = node.Tag() != "?" || isVerbatimField(fieldPath);
      return isText ? Json(getText(node)) : convertPlainScalar(validateScalar(node));
    }
    if (node.IsSequence()) {
      Json list = Json::array();
      const std::string itemPath = fieldPath + "[]";
      for (const YAML::Node& item : node) list.push_back(convert(item, itemPath, depth + 1));
      return list;
    }
    return node.IsMap() ? convertMap(node, fieldPath, depth) : Json();
  }

 private:
  [[noreturn]] static void fail(const YAML::Node& node, const std::string& message) {
    throw InputError("line {}: {}", node.Mark().line + 1, message);
  }

  const YAML::Node& validateScalar(const YAML::Node& scalar) {
    textBytes_ += scalar.Scalar().size();
    if (textBytes_ > kMaxTextBytes)
      fail(scalar, fmt::format("the strings total more than {} bytes", kMaxTextBytes));
    try {
      std::ignore = Json(scalar.Scalar()).dump();
    } catch (const Json::type_error&) {
      fail(scalar, "invalid UTF-8; save the file as UTF-8");
    }
    return scalar;
  }

  const std::string& getText(const YAML::Node& scalar) { return validateScalar(scalar).Scalar(); }

  Json convertMap(const YAML::Node& node, const std::string& fieldPath, int depth) {
    Json object = Json::object();
    Json inherited = Json::object();
    for (const auto& entry : node) {
      if (!entry.first.IsScalar()) fail(entry.first, "a key must be a scalar");
      const std::string key = getText(entry.first);
      if (object.contains(key)) fail(entry.first, fmt::format("duplicate key '{}'", key));
      // Only isVerbatimField reads the path, and it matches short keys. Truncating `key` to 16
      // characters bounds the cost of copying the path for each descendant.
      const std::string childPath =
          key == "<<" ? fieldPath : fmt::format("{}.{:.16}", fieldPath, key);
      Json value = convert(entry.second, childPath, depth + 1);
      if (key == "<<" && value.is_object()) {
        inherited.update(value);
      } else {
        object[key] = std::move(value);
      }
    }
    inherited.update(object);
    return inherited;
  }

  size_t valueCount_ = 0;
  size_t textBytes_ = 0;
};

// yaml-cpp does not advance past a stray comma at the top level, and emits empty documents until
// memory runs out. This dry run checks that each document starts after the previous one.
class ProgressCheck final : public YAML::EventHandler {
 public:
  static void run(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    ProgressCheck check;
    while (parser.HandleNextDocument(check)) {
    }
  }

 private:
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(const Mark& mark) override {
    if (std::exchange(lastStart_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "unexpected character");
    }
  }
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnScalar(const Mark&, const std::string&, Anchor, const std::string&) override {}
  void OnSequenceStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnMapEnd() override {}

  int lastStart_ = -1;
};

// Returns a hint about invisible characters, which yaml-cpp's error message does not mention.
std::string_view getWhitespaceHint(const std::string& text) {
  const auto has = [&](const char* part) { return text.contains(part); };
  if (has("\n\t")) return "; indent with spaces, not tabs";
  if (has("\u00A0")) return "; replace the no-break spaces with plain ones";
  if (has("\r") && !has("\n")) return "; end the lines with LF or CRLF, not CR alone";
  return "";
}

// JSON is valid YAML except for escaped surrogate pairs, which Python's json module writes for
// emoji. This replaces them with UTF-8.
std::string unescapeSurrogatePairs(std::string text) {
  // nlohmann/json stops parsing at a NUL.
  if (!text.contains("\\u") || text.contains('\0') || !Json::accept(text)) return text;
  constexpr size_t kPairLength = 12;
  std::string result;
  for (size_t offset = 0; offset < text.size();) {
    const std::string_view remaining(&text[offset], text.size() - offset);
    const bool isPair =
        remaining.starts_with("\\u") && std::tolower(remaining[2]) == 'd' && remaining[3] >= '8';
    const size_t length = isPair ? kPairLength : 1 + static_cast<size_t>(remaining[0] == '\\');
    const std::string part(remaining.substr(0, length));
    result += isPair ? Json::parse('"' + part + '"').get<std::string>() : part;
    offset += length;
  }
  return result;
}

}  // namespace

Json parseYaml(const std::string& text, const std::string& fieldPath) {
  const std::string yaml = unescapeSurrogatePairs(text);
  std::vector<YAML::Node> documents;
  try {
    ProgressCheck::run(yaml);
    documents = YAML::LoadAll(yaml);
  } catch (const YAML::DeepRecursion& error) {
    throw InputError("line {}: nested more than {} deep", error.mark.line + 1, kMaxYamlDepth);
  } catch (const YAML::Exception& error) {
    throw InputError("line {}: not valid YAML: {}{}", error.mark.line + 1, error.msg,
                     getWhitespaceHint(text));
  }
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.size() > 1)
    throw InputError("the YAML has {} documents, expected 1", documents.size());
  return documents.empty() ? Json() : YamlToJsonConverter().convert(documents.front(), fieldPath);
}

}  // namespace lockstep
