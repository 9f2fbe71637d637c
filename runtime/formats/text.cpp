#include "formats/text.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

#include <utf8proc.h>

namespace lockstep {
namespace {

const utf8proc_uint8_t* getUtf8Bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

}  // namespace

std::string toLowerAscii(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  }
  return lower;
}

std::string normalizeText(std::string_view text) {
  const auto isAscii = [](unsigned char byte) { return byte < 0x80; };
  if (std::ranges::all_of(text, isAscii) || !isValidUtf8(text)) {
    return toLowerAscii(trimSpaces(text));
  }
  // The options are those of utf8proc_NFKC_Casefold, which would stop at a NUL character.
  constexpr auto kOptions = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  utf8proc_uint8_t* bytes = nullptr;
  const auto size = utf8proc_map(getUtf8Bytes(text), std::ssize(text), &bytes, kOptions);
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(bytes, std::free);
  return std::string(trimSpaces({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)}));
}

std::string_view trimSpaces(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

bool isCurrencySymbol(std::string_view text) {
  utf8proc_int32_t codePoint = 0;
  return !text.empty() &&
         utf8proc_iterate(getUtf8Bytes(text), std::ssize(text), &codePoint) == std::ssize(text) &&
         utf8proc_category(codePoint) == UTF8PROC_CATEGORY_SC;
}

bool isValidUtf8(std::string_view text) {
  return utf8proc_decompose(getUtf8Bytes(text), std::ssize(text), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

}  // namespace lockstep
