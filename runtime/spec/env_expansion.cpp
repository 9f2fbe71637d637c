#include "spec/env_expansion.h"

#include "base/error.h"

namespace lockstep {

std::string expandReferences(std::string_view text, const Environment& variables) {
  constexpr size_t kMaxExpandedBytes = 128 * 1024 - 1;  // Linux's MAX_ARG_STRLEN, less a NUL.
  std::string result;
  for (std::string_view remaining = text; !remaining.empty();) {
    const size_t dollarCount = std::min(remaining.find_first_not_of('$'), remaining.size());
    size_t consumed =
        dollarCount > 0 ? dollarCount : std::min(remaining.find('$'), remaining.size());
    if (dollarCount == 0 || !remaining.substr(dollarCount).starts_with('(')) {
      result += remaining.substr(0, consumed);
    } else if (dollarCount > 1) {
      result.append(dollarCount / 2, '$');
      consumed = dollarCount / 2 * 2;
    } else if (const size_t end = remaining.find(')'); end == std::string_view::npos) {
      result += remaining;
      consumed = remaining.size();
    } else {
      const auto found = variables.find(std::string(remaining.substr(2, end - 2)));
      consumed = end + 1;
      result += found != variables.end() ? found->second : remaining.substr(0, consumed);
    }
    remaining.remove_prefix(consumed);
    if (result.size() > kMaxExpandedBytes) {
      throw InputError("'{:.60}' expands to more than the limit of {} bytes", text,
                       kMaxExpandedBytes);
    }
  }
  return result;
}

void applyEnv(const std::vector<EnvVarSpec>& entries, Environment& variables) {
  for (const EnvVarSpec& entry : entries) {
    if (!entry.value) continue;
    variables[entry.name] =
        withContext("spec.env", [&] { return expandReferences(*entry.value, variables); });
  }
}

}  // namespace lockstep
