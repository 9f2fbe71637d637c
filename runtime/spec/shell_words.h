#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct ShellWord {
  std::string text;  // The word without its quotes and backslashes.
  // The word occupies the bytes [begin, end) of the script.
  size_t begin = 0;
  size_t end = 0;
  bool isLiteral = true;  // This is false if the word has a variable or a command substitution.
};

// Splits a POSIX shell script into the words of its simple commands, without comments and
// redirections. It expands nothing, and accepts any input.
std::vector<std::vector<ShellWord>> splitShellCommands(std::string_view script);

}  // namespace lockstep
