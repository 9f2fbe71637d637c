#pragma once

#include <string>
#include <string_view>

// Comparison and validation of UTF-8 text.

namespace lockstep {

// Converts ASCII letters to lowercase.
std::string toLowerAscii(std::string_view text);

// Returns the form that texts share if they differ only in letter case, Unicode normalization or
// surrounding spaces (NFKC_Casefold). In invalid UTF-8, only ASCII letters are converted.
std::string normalizeText(std::string_view text);

std::string_view trimSpaces(std::string_view text);

// Returns true if `text` is one code point in the Unicode category of currency symbols.
bool isCurrencySymbol(std::string_view text);

bool isValidUtf8(std::string_view text);

}  // namespace lockstep
