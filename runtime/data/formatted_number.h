#pragma once

#include <optional>
#include <string>

namespace lockstep {

// A number as a spreadsheet displays it, such as "-$1,234.50", "1 234,5" or "12%".
struct FormattedNumber {
  double value = 0;  // For "12%", it is 0.12.
  std::string unit;  // It is empty, "%", or a currency symbol or code.
  // Each of these is '.', ',', or 0 if the text has no such separator.
  char decimalSeparator = 0;
  char thousandsSeparator = 0;
  char ambiguousSeparator = 0;  // It may be either of the two, as in "1,234".
};

// An ambiguous separator is read as a decimal separator, unless it equals `thousandsSeparator`.
std::optional<FormattedNumber> parseFormattedNumber(std::string_view rawValue,
                                                    char thousandsSeparator);

// Returns true if the only separator of `number`, at `offset`, may be either a decimal or a
// thousands separator, as in "1,234".
bool isSeparatorAmbiguous(std::string_view number, size_t offset);

}  // namespace lockstep
