#pragma once

#include <sys/types.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file_descriptor.h"

namespace lockstep {

using Environment = std::map<std::string, std::string>;

struct Command {
  // The first argument is the program, which is searched for in the child's PATH.
  std::vector<std::string> arguments;
  Environment environment;  // These variables override the inherited ones.
  // Receives the child's stdout and stderr. If null, the child inherits both.
  const FileDescriptor* output = nullptr;
  const FileDescriptor* errorOutput = nullptr;  // If set, overrides `output` for stderr.
  // If set, the read end of a pipe. When the write end is closed, the kernel sends SIGKILL to the
  // child's process group.
  const FileDescriptor* parentDeathPipe = nullptr;
  // If true, the kernel kills the child when the thread that started it exits (PR_SET_PDEATHSIG).
  bool diesWithParent = true;
  // If false, the child gets only the variables in `environment`.
  bool inheritsEnvironment = true;
};

struct ExitStatus {
  // The exit code is unknown for a process that is not a child of this one.
  static constexpr int kUnknownCode = -1;

  static constexpr int kCannotExecute = 127;

  int code = 0;
  int signal = 0;

  bool succeeded() const { return code == 0 && signal == 0; }
  // Returns a phrase such as "was killed by signal 9 (Killed)".
  std::string describe() const;
};

// Refers to a process through a pidfd, so PID reuse cannot redirect a signal or a wait.
class Process {
 public:
  // Starts `command` in a new session, so Ctrl-C in a terminal reaches only the parent.
  static Process start(const Command& command);
  // Reattaches to process `pid`, for which getStartTime() returned `startTime`. Returns nullopt if
  // that process no longer exists.
  static std::optional<Process> adopt(pid_t pid, const std::string& startTime);

  pid_t pid() const { return pid_; }
  // Returns an opaque string of getHostIdentity() and the process's start time. It distinguishes
  // this process from a later one with the same PID, even after a reboot.
  std::string getStartTime() const;
  void signal(int signalNumber) const;
  // The descriptor becomes readable when the process exits.
  pollfd getPollFd() const { return {.fd = pidFd_.get(), .events = POLLIN}; }
  // Reaps the process and returns its exit status, or returns nullopt if it is still running.
  std::optional<ExitStatus> tryWait();
  ExitStatus wait();

 private:
  Process(pid_t pid, FileDescriptor pidFd) : pid_(pid), pidFd_(std::move(pidFd)) {}

  pid_t pid_;
  FileDescriptor pidFd_;
  std::optional<ExitStatus> exitStatus_;
};

// Delivers signals through a signalfd. Construct it before starting any thread, so that all threads
// inherit the signal mask.
class SignalQueue {
 public:
  SignalQueue(std::initializer_list<int> signals);

  pollfd getPollFd() const { return {.fd = signalFd_.get(), .events = POLLIN}; }
  std::optional<int> tryPop() const;

 private:
  FileDescriptor signalFd_;
};

// Returns true if this process or one of its ancestors was started by mpirun.
bool isUnderMpirun();

// Returns all environment variables of this process.
Environment getEnvironment();
// Returns the value of an environment variable. Throws InputError if it is not set.
std::string requireEnv(const char* name);
std::string getEnvOr(const char* name, const std::string& defaultValue);

}  // namespace lockstep
