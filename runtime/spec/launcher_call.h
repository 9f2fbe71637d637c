#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"

// Finds the launchers in a command. A launcher is a program that starts a pod's workers itself.

namespace lockstep {

constexpr std::string_view kTorchrunEnvPrefix = "PET_";

enum class LauncherKind : uint8_t { Torchrun, Accelerate, DeepSpeed };

// Locates a word of a command: either an entire argument, or the bytes [begin, end) of an argument
// that is a shell script.
struct WordLocation {
  size_t argumentIndex = 0;
  bool isInShellScript = false;
  size_t begin = 0;
  size_t end = 0;
};

struct LauncherOption {
  std::string name;  // The unabbreviated name without leading dashes, and with '-' for '_'.
  std::string value;
  bool isLiteral = true;  // This is false if the value is known only after an expansion.
  std::string text;       // The option as it was typed, for error messages.
  WordLocation location;  // The location of the name.
};

struct LauncherCall {
  LauncherKind kind = LauncherKind::Torchrun;
  WordLocation location;                // The last word before the launcher's options.
  std::vector<LauncherOption> options;  // This excludes the options of the training script.

  // Returns the last option with this name, which is the effective one, or null.
  const LauncherOption* findOption(std::string_view name) const;
  bool hasOption(std::string_view name) const { return findOption(name) != nullptr; }
};

std::string_view getLauncherName(LauncherKind kind);

// Returns the calls in order. It looks behind wrappers such as `env` and `uv run`, and into the
// script of `sh -c`. torchrun reads an option's default from a variable such as PET_NNODES, so its
// options include those in `environment` and in the command's own assignments.
std::vector<LauncherCall> findLauncherCalls(const std::vector<std::string>& command,
                                            Environment environment = {});

}  // namespace lockstep
