#include "spec/shell_words.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

constexpr std::string_view kBlanks = " \t\r";
constexpr std::string_view kSeparators = ";&|()\n";
constexpr std::string_view kRedirections = "<>";

class ShellTokenizer {
 public:
  explicit ShellTokenizer(std::string_view script) : script_(script) {}

  std::vector<std::vector<ShellWord>> readCommands() {
    std::vector<std::vector<ShellWord>> commands(1);
    bool isRedirectionTarget = false;
    while (offset_ < script_.size()) {
      if (isAt("\\\n")) {
        offset_ += 2;
      } else if (isAtAnyOf(kBlanks)) {
        ++offset_;
      } else if (isAt("#")) {
        skipTo(script_.find('\n', offset_));
      } else if (isAtAnyOf(kRedirections) || isAt("&>")) {
        skipTo(script_.find_first_not_of("<>&", offset_));
        isRedirectionTarget = true;
      } else if (isAtAnyOf(kSeparators)) {
        ++offset_;
        isRedirectionTarget = false;
        if (!commands.back().empty()) commands.emplace_back();
      } else {
        ShellWord word = readWord();
        const bool isFileDescriptor =
            isAtAnyOf(kRedirections) && !word.text.empty() &&
            word.text.find_first_not_of("0123456789") == std::string::npos;
        if (!std::exchange(isRedirectionTarget, false) && !isFileDescriptor) {
          commands.back().push_back(std::move(word));
        }
      }
    }
    if (commands.back().empty()) commands.pop_back();
    return commands;
  }

 private:
  bool isAt(std::string_view text) const { return script_.substr(offset_).starts_with(text); }
  bool isAtAnyOf(std::string_view characters) const {
    return offset_ < script_.size() && characters.contains(script_[offset_]);
  }
  void skipTo(size_t offset) { offset_ = std::min(offset, script_.size()); }

  // Skips a `...`, a $(...) or a ${...}.
  void skipSubstitution() {
    if (isAt("`")) {
      skipTo(script_.find('`', offset_ + 1));
      return skipTo(offset_ + 1);
    }
    const std::string_view brackets = isAt("$(") ? "()" : "{}";
    offset_ += 2;
    for (int depth = 1; depth > 0 && offset_ < script_.size(); ++offset_) {
      if (script_[offset_] == brackets.front()) ++depth;
      if (script_[offset_] == brackets.back()) --depth;
    }
  }

  ShellWord readWord() {
    ShellWord word{.begin = offset_};
    for (char quote = 0; offset_ < script_.size();) {
      const char character = script_[offset_];
      if (quote == 0 &&
          (isAtAnyOf(kBlanks) || isAtAnyOf(kSeparators) || isAtAnyOf(kRedirections))) {
        break;
      }
      const size_t start = offset_;
      if (quote == 0 ? isAtAnyOf("'\"") : character == quote) {
        quote = quote == 0 ? character : '\0';
        ++offset_;
      } else if (quote != '\'' && character == '\\') {
        if (!isAt("\\\n")) word.text += script_.substr(offset_ + 1, 1);
        skipTo(offset_ + 2);
      } else if (quote != '\'' && (isAt("`") || isAt("$(") || isAt("${"))) {
        skipSubstitution();
        word.text += script_.substr(start, offset_ - start);
        word.isLiteral = false;
      } else {
        word.text += script_[offset_++];
        word.isLiteral = word.isLiteral && (character != '$' || quote == '\'');
      }
    }
    word.end = offset_;
    return word;
  }

  std::string_view script_;
  size_t offset_ = 0;
};

}  // namespace

std::vector<std::vector<ShellWord>> splitShellCommands(std::string_view script) {
  return ShellTokenizer(script).readCommands();
}

}  // namespace lockstep
