#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

// Parsing of categorical and missing CSV fields.

namespace lockstep {

// Selects which differences in spelling are ignored when categories are compared. Both ignore the
// decimal separator and a trailing ".0".
enum class CaseFolding : uint8_t {
  Unicode,  // Ignores letter case and Unicode normalization.
  Ascii     // Ignores only the case of ASCII letters, for compatibility with older checkpoints.
};

// The distinct values of a categorical column.
class Categories {
 public:
  static constexpr size_t kUnknown = SIZE_MAX;

  // Returns the 0-based index of the value. Indices are assigned in order of first appearance, to
  // values that are distinct under CaseFolding::Ascii.
  size_t getOrAddIndex(std::string_view rawValue);
  // Returns the first raw value for each index.
  const std::vector<std::string>& rawValues() const { return rawValues_; }
  // Returns the raw values that are distinct under `folding`: numbers in ascending order, and then
  // text.
  std::vector<std::string> getSortedValues(CaseFolding folding) const;
  // Maps each index to that of the equivalent element of `known`, or to kUnknown. If several are
  // equivalent, the one that is equal under CaseFolding::Ascii is chosen.
  std::vector<size_t> mapIndices(const std::vector<std::string>& known) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, size_t, Hash, std::equal_to<>> indexByRawValue_;
  std::unordered_map<std::string, size_t> indexByKey_;
  std::vector<std::string> rawValues_;
};

// Returns true for a missing-value marker, such as "" or "NA".
bool isMissingValue(std::string_view rawValue);
// Parses a finite number with a decimal point.
std::optional<double> parsePlainNumber(std::string_view text);
// Parses a finite number with a decimal point or a decimal comma.
std::optional<double> parseNumber(std::string_view rawValue);

}  // namespace lockstep
