#include "base/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/machine.h"

namespace lockstep {
namespace {

FileDescriptor openPidFd(pid_t pid) {
  return FileDescriptor(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
}

std::vector<std::string> buildEnvironment(const Command& command) {
  Environment variables = command.environment;
  if (command.inheritsEnvironment) variables.merge(getEnvironment());
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> toNullTerminatedArray(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void execChild(const Command& command, pid_t parent, char* const* arguments,
                            char** environment) {
  setsid();
  if (command.diesWithParent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(EXIT_FAILURE);
  }
  if (command.output != nullptr) {
    dup2(command.output->get(), STDOUT_FILENO);
    dup2(command.output->get(), STDERR_FILENO);
  }
  if (command.errorOutput != nullptr) dup2(command.errorOutput->get(), STDERR_FILENO);
  constexpr int kParentDeathFd = STDERR_FILENO + 1;
  if (command.parentDeathPipe != nullptr) {
    dup2(command.parentDeathPipe->get(), kParentDeathFd);
    fcntl(kParentDeathFd, F_SETFD, 0);
    fcntl(kParentDeathFd, F_SETOWN, -getpid());
    fcntl(kParentDeathFd, F_SETSIG, SIGKILL);
    fcntl(kParentDeathFd, F_SETFL, O_ASYNC);
  }
  closefrom(command.parentDeathPipe != nullptr ? kParentDeathFd + 1 : kParentDeathFd);
  sigset_t emptySet;
  sigemptyset(&emptySet);
  sigprocmask(SIG_SETMASK, &emptySet, nullptr);
  environ = environment;  // execvpe would search the parent's PATH.
  execvp(arguments[0], arguments);
  _exit(ExitStatus::kCannotExecute);
}

}  // namespace

std::string ExitStatus::describe() const {
  if (signal != 0) return fmt::format("was killed by signal {} ({})", signal, strsignal(signal));
  if (code == kUnknownCode) return "ended";
  if (code == kCannotExecute) return "could not be started";
  return fmt::format("exited with status {}", code);
}

Process Process::start(const Command& command) {
  const std::vector<std::string> variables = buildEnvironment(command);
  std::vector<char*> environment = toNullTerminatedArray(variables);
  const std::vector<char*> arguments = toNullTerminatedArray(command.arguments);
  const pid_t parent = getpid();
  const pid_t child = checkSyscall(fork(), "fork");
  if (child == 0) execChild(command, parent, arguments.data(), environment.data());
  FileDescriptor pidFd = openPidFd(child);
  if (!pidFd) throwErrno("pidfd_open");
  return {child, std::move(pidFd)};
}

std::optional<Process> Process::adopt(pid_t pid, const std::string& startTime) {
  Process process(pid, openPidFd(pid));
  if (!process.pidFd_ || process.getStartTime() != startTime) return std::nullopt;
  return process;
}

std::string Process::getStartTime() const {
  std::string line;
  getline(std::ifstream(fmt::format("/proc/{}/stat", pid_)), line);
  // The start time is the 20th field after the command name, which may itself contain spaces.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string startTime;
  for (int field = 0; field < 20; ++field) fields >> startTime;
  return getHostIdentity() + "/" + startTime;
}

void Process::signal(int signalNumber) const {
  syscall(SYS_pidfd_send_signal, pidFd_.get(), signalNumber, nullptr, 0);
}

std::optional<ExitStatus> Process::tryWait() {
  pollfd pollFd = getPollFd();
  if (exitStatus_ || !pollUntil({&pollFd, 1}, Clock::now())) return exitStatus_;
  siginfo_t info{};
  if (waitid(P_PIDFD, static_cast<id_t>(pidFd_.get()), &info, WEXITED) < 0) {
    exitStatus_ = ExitStatus{.code = ExitStatus::kUnknownCode};
  } else if (info.si_code == CLD_EXITED) {
    exitStatus_ = ExitStatus{.code = info.si_status};
  } else {
    exitStatus_ = ExitStatus{.signal = info.si_status};
  }
  return exitStatus_;
}

ExitStatus Process::wait() {
  pollfd pollFd = getPollFd();
  while (!tryWait()) pollUntil({&pollFd, 1}, Clock::now() + 1h);
  return *exitStatus_;
}

SignalQueue::SignalQueue(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signalNumber : signals) sigaddset(&set, signalNumber);
  // Exclude SIGHUP if it is ignored, as under nohup: a blocked signal is queued even when ignored.
  struct sigaction sighupAction{};
  sigaction(SIGHUP, nullptr, &sighupAction);
  if (sighupAction.sa_handler == SIG_IGN) sigdelset(&set, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  signalFd_ =
      FileDescriptor(checkSyscall(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
}

std::optional<int> SignalQueue::tryPop() const {
  signalfd_siginfo info{};
  if (read(signalFd_.get(), &info, sizeof info) < 0) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

Environment getEnvironment() {
  Environment variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const char* equals = std::strchr(*entry, '=');
    if (equals != nullptr) variables.emplace(std::string_view(*entry, equals), equals + 1);
  }
  return variables;
}

std::string getEnvOr(const char* name, const std::string& defaultValue) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : defaultValue;
}

bool isUnderMpirun() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
}

std::string requireEnv(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw InputError("the environment variable {} is not set", name);
  return value;
}

}  // namespace lockstep
