#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep {

// The order of the day and the month in a date such as 01/02/2024.
enum class DateOrder : uint8_t { Unknown, DayFirst, MonthFirst };

struct FormattedDate {
  double days = 0;  // Days since 1970-01-01T00:00Z. A time without a UTC offset counts as UTC.
  DateOrder requiredOrder = DateOrder::Unknown;  // It is set if the other order is invalid.
  bool isAmbiguous = false;                      // Whether the other order gives another date.
};

// Parses a date with a four-digit year and an optional time. An ambiguous date is read day first,
// unless `order` is MonthFirst.
std::optional<FormattedDate> parseFormattedDate(std::string_view rawValue, DateOrder order);

}  // namespace lockstep
