#include "spec/launcher_call.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <ranges>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "spec/shell_words.h"

namespace lockstep {
namespace {

struct CommandWord {
  std::string text;
  bool isLiteral = true;
  WordLocation location;
};

using CommandWords = std::span<const CommandWord>;

// Each list of names is separated by spaces.
struct LauncherSyntax {
  std::string_view name;
  std::string_view programs;
  std::string_view modules;         // Python modules that are the launcher, for `python -m`.
  std::string_view switches;        // The options that take no value.
  std::string_view checkedOptions;  // The other options that Lockstep reads.
};

// The rows are indexed by LauncherKind.
constexpr std::array<LauncherSyntax, 3> kLauncherSyntaxes{{
    {"torchrun", "torchrun", "torch.distributed.run torch.distributed.launch",
     "standalone m module no-python run-path use-env virtual-local-rank",
     "nnodes nproc-per-node node-rank master-addr rdzv-backend rdzv-endpoint"},
    {"accelerate launch", "accelerate-launch", "accelerate.commands.launch",
     "q quiet cpu multi-gpu tpu enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic "
     "dynamo-use-regional-compilation use-deepspeed use-fsdp use-parallelism-config "
     "use-megatron-lm same-network m module no-python tpu-cluster no-tpu-cluster tpu-use-sudo "
     "downcast-bf16 fp8-use-autocast-during-eval debug",
     "num-processes num-machines machine-rank main-process-ip main-process-port config-file"},
    {"deepspeed", "deepspeed ds", "deepspeed.launcher.runner",
     "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training "
     "bind-cores-to-rank q quiet",
     "num-nodes num-gpus num-accelerators node-rank master-addr hostfile include exclude"},
}};

constexpr std::string_view kShells = "sh bash dash ash ksh zsh";
constexpr std::string_view kShellKeywords = "if then else elif while until do { !";
// These programs run the command that follows their own arguments.
constexpr std::string_view kWrappers =
    "exec command time env nice ionice nohup setsid stdbuf timeout taskset numactl tini dumb-init "
    "nsys uv poetry pdm pipenv pixi conda mamba micromamba";
constexpr std::string_view kPackageSubcommands = "add install pip remove sync update create";

auto splitNames(std::string_view names) {
  return names | std::views::split(' ') |
         std::views::transform([](auto name) { return std::string_view(name); });
}

bool isListed(std::string_view names, std::string_view name) {
  return std::ranges::contains(splitNames(names), name);
}

std::string_view getProgramName(const CommandWord& word) {
  return std::string_view(word.text).substr(word.text.rfind('/') + 1);
}

// Returns the index of the word that names the program which does the work, or words.size().
size_t findProgramIndex(CommandWords words) {
  bool isBehindWrapper = false;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string_view name = getProgramName(words[index]);
    if (words[index].text.contains('=') || isListed(kShellKeywords, name)) continue;
    if (isListed(kWrappers, name)) {
      isBehindWrapper = true;
      continue;
    }
    if (!isBehindWrapper || name.ends_with(".py") || name.ends_with(".sh")) return index;
    if (isListed(kPackageSubcommands, name)) break;
    // Skip the values of these wrapper options, which may look like a program: `--with deepspeed`.
    if (isListed("--with --extra --group --name -n -e --strategy", words[index - 1].text)) continue;
    if (name.starts_with("python") || isListed(kShells, name) ||
        isListed("torchrun accelerate accelerate-launch deepspeed", name)) {
      return index;
    }
  }
  return words.size();
}

// Python's argparse accepts any unambiguous prefix of a long option.
std::string expandOptionName(const LauncherSyntax& syntax, std::string_view typed) {
  for (const auto& [alias, name] :
       {std::pair{"-H", "hostfile"}, {"-i", "include"}, {"-e", "exclude"}}) {
    if (typed == alias) return name;
  }
  std::string name(typed.substr(std::min(typed.find_first_not_of('-'), typed.size())));
  std::ranges::replace(name, '_', '-');
  if (name.size() < 2 || isListed(syntax.switches, name)) return name;
  for (const std::string_view names : {syntax.checkedOptions, syntax.switches}) {
    for (const std::string_view candidate : splitNames(names)) {
      if (candidate.starts_with(name)) return std::string(candidate);
    }
  }
  return name;
}

// words[0] is the last word before the options.
LauncherCall parseLauncherCall(LauncherKind kind, CommandWords words) {
  const LauncherSyntax& syntax = kLauncherSyntaxes[std::to_underlying(kind)];
  LauncherCall call{.kind = kind, .location = words.front().location};
  for (size_t index = 1; index < words.size() && words[index].text.starts_with('-'); ++index) {
    const CommandWord& word = words[index];
    if (word.text == "--") break;
    const size_t equals = word.text.find('=');
    LauncherOption option{.name = expandOptionName(syntax, word.text.substr(0, equals)),
                          .isLiteral = word.isLiteral,
                          .text = word.text,
                          .location = word.location};
    if (equals != std::string::npos) {
      option.value = word.text.substr(equals + 1);
    } else if (!isListed(syntax.switches, option.name) && index + 1 < words.size() &&
               !words[index + 1].text.starts_with('-')) {
      option.value = words[++index].text;
      option.isLiteral = words[index].isLiteral;
      option.text += " " + option.value;
    }
    call.options.push_back(std::move(option));
  }
  return call;
}

// words[0] is the program.
std::optional<LauncherCall> findLauncherCall(CommandWords words) {
  if (words.empty()) return std::nullopt;
  // A variable such as $PYTHON may name the interpreter.
  const bool isInterpreter = getProgramName(words[0]).starts_with("python") || !words[0].isLiteral;
  size_t index = 0;
  bool isModule = false;
  if (isInterpreter && !isListed("torchrun accelerate deepspeed", getProgramName(words[0]))) {
    for (index = 1; index < words.size() && words[index].text.starts_with('-') && !isModule;
         ++index) {
      const std::string& option = words[index].text;
      isModule = !option.starts_with("--") && option.ends_with('m');
      if (option == "-W" || option == "-X") ++index;
    }
    if (index >= words.size()) return std::nullopt;
  }
  const std::string_view name = getProgramName(words[index]);
  const bool isAccelerate =
      name == (isModule ? "accelerate.commands.accelerate_cli" : "accelerate");
  if (isAccelerate && index + 1 < words.size() && words[index + 1].text == "launch") {
    return parseLauncherCall(LauncherKind::Accelerate, words.subspan(index + 1));
  }
  for (const auto& [kind, syntax] : std::views::enumerate(kLauncherSyntaxes)) {
    if (isListed(isModule ? syntax.modules : syntax.programs, name)) {
      return parseLauncherCall(static_cast<LauncherKind>(kind), words.subspan(index));
    }
  }
  return std::nullopt;
}

// Returns the script of `sh -c SCRIPT`, or null. words[0] is the program.
const CommandWord* findShellScript(CommandWords words) {
  if (words.empty() || !isListed(kShells, getProgramName(words[0]))) return nullptr;
  bool hasScriptOption = false;
  for (size_t index = 1; index < words.size(); ++index) {
    const std::string& text = words[index].text;
    if (!text.starts_with('-')) return hasScriptOption ? &words[index] : nullptr;
    if (text.starts_with("--")) continue;
    hasScriptOption = hasScriptOption || text.contains('c');
    if (text.contains('o') || text.contains('O')) ++index;  // As in `-o pipefail`.
  }
  return nullptr;
}

// Returns the words from the program on. Adds the assignments before it, or those of `export`, to
// `environment`.
CommandWords skipToProgram(CommandWords words, Environment& environment) {
  const CommandWords program = words.subspan(findProgramIndex(words));
  const bool isExport = !program.empty() && program.front().text == "export";
  for (const CommandWord& word : isExport ? words : words.first(words.size() - program.size())) {
    if (const size_t equals = word.text.find('='); equals != std::string::npos) {
      environment[word.text.substr(0, equals)] = word.text.substr(equals + 1);
    }
  }
  return program;
}

void addTorchrunDefaults(LauncherCall& call, const Environment& environment) {
  if (call.kind != LauncherKind::Torchrun) return;
  for (const auto& [variable, value] : environment) {
    if (!variable.starts_with(kTorchrunEnvPrefix)) continue;
    std::string name = variable.substr(kTorchrunEnvPrefix.size());
    for (char& character : name) {
      character = character == '_'
                      ? '-'
                      : static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
    }
    if (call.hasOption(name) || (name == "standalone" && value == "0")) continue;
    call.options.push_back({.name = name,
                            .value = value,
                            .isLiteral = value.find_first_of("$`") == std::string::npos,
                            .text = fmt::format("{}={}", variable, value)});
  }
}

}  // namespace

const LauncherOption* LauncherCall::findOption(std::string_view name) const {
  const auto found = std::ranges::find_last(options, name, &LauncherOption::name);
  return found.empty() ? nullptr : &found.front();
}

std::string_view getLauncherName(LauncherKind kind) {
  return kLauncherSyntaxes[std::to_underlying(kind)].name;
}

std::vector<LauncherCall> findLauncherCalls(const std::vector<std::string>& command,
                                            Environment environment) {
  std::vector<CommandWord> arguments;
  arguments.reserve(command.size());
  for (const std::string& argument : command) {
    arguments.push_back({argument, !argument.contains("$("), {arguments.size()}});
  }
  const CommandWords program = skipToProgram(arguments, environment);
  const CommandWord* script = findShellScript(program);
  std::vector<LauncherCall> calls;
  const auto appendCall = [&](CommandWords words) {
    std::optional<LauncherCall> call = findLauncherCall(words);
    if (!call) return;
    addTorchrunDefaults(*call, environment);
    calls.push_back(std::move(*call));
  };
  if (script == nullptr) {
    appendCall(program);
    return calls;
  }
  for (const std::vector<ShellWord>& shellWords : splitShellCommands(script->text)) {
    std::vector<CommandWord> words;
    words.reserve(shellWords.size());
    for (const ShellWord& word : shellWords) {
      words.push_back({word.text,
                       word.isLiteral && !word.text.contains("$("),
                       {script->location.argumentIndex, true, word.begin, word.end}});
    }
    appendCall(skipToProgram(words, environment));
  }
  return calls;
}

}  // namespace lockstep
