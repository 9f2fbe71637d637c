#pragma once

#include <array>
#include <functional>

#include "base/process.h"

namespace lockstep {

// One process of spec.command. Its output is forwarded line by line, prefixed with its rank.
class ScriptProcess {
 public:
  // Receives complete lines, and STDOUT_FILENO or STDERR_FILENO as `stream`.
  using Printer = std::function<void(int stream, std::string_view lines)>;

  ScriptProcess(Command command, int rank, Printer print);

  void appendPollFds(std::vector<pollfd>& pollFds, bool canRead) const;
  // Forwards output and reaps the process. Call it when a descriptor from appendPollFds is ready.
  // Unless `canRead`, the output of a running process stays in its pipes, and the process blocks
  // when they are full.
  void pollOutput(bool canRead);

  // After stop(), the exit status is set only when the entire process group has exited, because a
  // shell does not wait for its children.
  const std::optional<ExitStatus>& exit() const { return exit_; }
  int rank() const { return rank_; }
  // Returns whether the process ran to its end and exited with status 0. It is false after stop(),
  // because status 0 may then come from a signal handler.
  bool hasCompleted() const { return exit_ && exit_->succeeded() && !isStopRequested_; }
  pid_t pid() const { return process_->pid(); }
  // Sends `signal` to the process group. The resulting exit is not a failure unless the process has
  // printed a traceback.
  void stop(int signal);

  // Returns the exit status with the traceback or the tail of stderr. The result is empty if the
  // process is running or has not failed.
  std::string describeFailure() const;
  // Returns the Unix time of the traceback that ended the process, or else that of its exit.
  double failedAt() const { return failedAt_; }

 private:
  struct Stream {
    FileDescriptor pipe;
    std::string partialLine;
  };

  // Returns false if no more output is currently available.
  bool readFrom(Stream& stream, int outputFd);
  void recordErrorLine(std::string_view line);

  int rank_;
  std::string program_;
  Printer print_;
  std::array<Stream, 2> streams_;
  FileDescriptor parentDeathPipe_;
  std::optional<Process> process_;
  bool isReaped_ = false;
  std::optional<ExitStatus> exit_;
  bool isStopRequested_ = false;
  std::string stderrTail_;  // This starts at the last traceback, if there is one.
  bool hasTraceback_ = false;
  double failedAt_ = 0;
};

// Makes this process a subreaper, so that its orphaned descendants become its children.
void becomeSubreaper();
// Reaps the orphans that have exited, but not `directChildren`.
void reapOrphans(const std::vector<ScriptProcess>& directChildren);
// Kills all remaining children, and returns true if there were any. Call it after every
// ScriptProcess has exited.
bool killOrphans();

}  // namespace lockstep
