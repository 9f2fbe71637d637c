#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>
#include <unordered_set>
#include <vector>

#include "data/number_format.h"

namespace lockstep {

// Counts the CSV fields of one kind, and keeps the first occurrence for error messages.
struct FieldOccurrences {
  size_t count = 0;
  size_t row = 0;
  std::string rawValue;

  void add(std::string_view value, size_t rowNumber) {
    if (count++ == 0) setFirst(value, rowNumber);
  }
  explicit operator bool() const { return count > 0; }
  // Returns text such as "'12%' in row 3".
  std::string describe() const;

 private:
  void setFirst(std::string_view value, size_t rowNumber);
};

// The fields that determine the decimal separator of a column or of a file.
struct SeparatorEvidence {
  // Element 0 counts the fields that imply a decimal point, and element 1 a decimal comma.
  std::array<FieldOccurrences, 2> decimal;
  char thousandsSeparator = 0;

  void merge(const SeparatorEvidence& other);
  bool isContradictory() const { return decimal[0] && decimal[1]; }
};

// Parses the fields of one numeric column: numbers, percentages, amounts, booleans or dates. The
// meaning of a field such as 1,234 or 01/02/2024 depends on other fields, so call resolveFormat()
// after the last row, and then parseAgain() for each field if needsSecondPass().
class NumberParser {
 public:
  // Returns NaN for a missing value, and 0 for an invalid one, which is recorded.
  double parse(std::string_view rawValue, size_t row) {
    double value = 0;
    const auto [end, error] = std::from_chars(rawValue.begin(), rawValue.end(), value);
    if (error != std::errc() || end != rawValue.end() || !fitsFloat(value)) [[unlikely]] {
      return parseFormatted(rawValue, row);
    }
    if (!separators_.decimal[0]) recordPoint(rawValue, row);
    recordUnitless(value, rawValue, row);
    return value;
  }

  // Returns the value of a field for which parse() returned `firstPassValue`, in the resolved
  // format.
  double parseAgain(std::string_view rawValue, double firstPassValue) const;

  const FieldOccurrences& invalidFields() const { return invalid_; }
  // Returns true if at least half of the fields are invalid.
  bool isMostlyInvalid() const;
  // Returns true if most invalid fields are distinct, as IDs and free text are.
  bool hasUniqueInvalidFields() const;
  const SeparatorEvidence& separators() const { return separators_; }

  // Determines format(), and returns a message for each ambiguity or conflict. `trained` is the
  // column's format in the training file, or null while that file is being parsed. `file` is the
  // merged separators() of all numeric columns.
  std::vector<std::string> resolveFormat(const SeparatorEvidence& file, char delimiter,
                                         const NumberFormat* trained);
  const NumberFormat& format() const { return format_; }
  bool needsSecondPass() const;

 private:
  enum class SeparatorRole : uint8_t { Decimal, Thousands, Ambiguous };

  static bool fitsFloat(double value) {
    return std::abs(value) <= std::numeric_limits<float>::max();
  }
  void recordUnitless(double value, std::string_view rawValue, size_t row) {
    unitless_[static_cast<size_t>(value != 0) + static_cast<size_t>(value != 0 && value != 1)].add(
        rawValue, row);
  }
  void recordPoint(std::string_view rawValue, size_t row);
  void recordUnit(std::string_view unit, std::string_view rawValue, size_t row);
  double parseFormatted(std::string_view rawValue, size_t row);

  SeparatorRole resolveSeparator(char separator, const SeparatorEvidence& file, char delimiter,
                                 bool isThousandsInTraining) const;
  std::optional<std::string> resolveDateOrder(const NumberFormat* trained);
  const FieldOccurrences* findUnitlessConflict(std::string_view unit) const;
  std::optional<std::string> findUnitError(const NumberFormat* trained) const;

  NumberFormat format_;
  SeparatorEvidence separators_;
  std::array<FieldOccurrences, 2> ambiguousSeparators_;  // The points, and the commas.
  bool hasValueWithoutSeparator_ = false;
  std::array<FieldOccurrences, 3> unitless_;  // The zeros, the ones, and all other numbers.
  FieldOccurrences booleans_;
  FieldOccurrences firstUnitFields_;  // The fields with format_.unit.
  FieldOccurrences otherUnitFields_;
  FieldOccurrences dayFirstDates_;
  FieldOccurrences monthFirstDates_;
  FieldOccurrences ambiguousDates_;
  FieldOccurrences invalid_;
  std::unordered_set<size_t> invalidHashes_;  // Estimates the distinct count of invalid fields.
};

}  // namespace lockstep
