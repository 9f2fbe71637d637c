#include "base/log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>

#include <fmt/chrono.h>

namespace lockstep {
namespace {

constexpr std::string_view kClearLine = "\r\033[K";

}  // namespace

bool isLogTerminal() {
  static const bool isTerminal = isatty(STDERR_FILENO) == 1;
  return isTerminal;
}

void writeLogLine(std::string line) {
  std::ranges::replace_if(
      line, [](unsigned char character) { return std::iscntrl(character) != 0; }, ' ');
  std::fputs(fmt::format("{}{}\n", isLogTerminal() ? kClearLine : "", line).c_str(), stderr);
}

void drawProgressLine(std::string_view line) {
  // Disable line wrapping while drawing, so that a narrow terminal does not scroll.
  std::fputs(fmt::format("{}\033[?7l{}\033[?7h", kClearLine, line).c_str(), stderr);
}

std::string formatBytes(double bytes) {
  constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB", "PB"};
  size_t unit = 0;
  for (; bytes >= 1000 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string formatTime(double unixTime) {
  return fmt::format("{:%FT%TZ}", fmt::gmtime(static_cast<std::time_t>(unixTime)));
}

std::string formatSeconds(double seconds) {
  const auto totalSeconds = static_cast<long>(seconds);
  if (totalSeconds < 60) return fmt::format("{:.1f} s", seconds);
  if (totalSeconds < 3600)
    return fmt::format("{} min {:02} s", totalSeconds / 60, totalSeconds % 60);
  return fmt::format("{} h {:02} min", totalSeconds / 3600, totalSeconds / 60 % 60);
}

}  // namespace lockstep
