#pragma once

#include <string>

#include "data/formatted_date.h"

namespace lockstep {

// How the values of a numeric CSV column are written.
struct NumberFormat {
  static constexpr std::string_view kDateUnit = "date";

  std::string unit;                // It is empty, "%", kDateUnit, or a currency symbol or code.
  std::string thousandsSeparator;  // It is empty, "." or ",".
  DateOrder dateOrder = DateOrder::Unknown;
};

}  // namespace lockstep
