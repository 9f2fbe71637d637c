#pragma once

#include <string_view>

namespace lockstep {

// The first byte of `input` selects a parser, which receives the remaining bytes. Returns false if
// the parser throws InputError. Any other exception is a bug.
bool parseByFirstByte(std::string_view input);

}  // namespace lockstep
