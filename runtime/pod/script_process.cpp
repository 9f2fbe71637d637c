#include "pod/script_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/proc_fs.h"

namespace lockstep {
namespace {

constexpr size_t kMaxLineBytes = 16384;
constexpr size_t kMaxErrorBytes = 6000;

// Returns the read end and the write end of a new pipe.
std::pair<FileDescriptor, FileDescriptor> makePipe() {
  std::array<int, 2> ends{};
  checkSyscall(pipe2(ends.data(), O_CLOEXEC), "pipe2");
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

// Returns nullopt if there is no such child. si_pid is 0 if no matching child has exited.
std::optional<siginfo_t> queryChildStatus(idtype_t kind, pid_t pid = 0) {
  siginfo_t child{};
  if (waitid(kind, static_cast<id_t>(pid), &child, WEXITED | WNOHANG | WNOWAIT) < 0) return {};
  return child;
}

}  // namespace

void becomeSubreaper() {
  checkSyscall(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
}

void reapOrphans(const std::vector<ScriptProcess>& directChildren) {
  while (const pid_t ended = queryChildStatus(P_ALL).value_or(siginfo_t()).si_pid) {
    if (std::ranges::contains(directChildren, ended, &ScriptProcess::pid)) return;
    waitpid(ended, nullptr, 0);
  }
}

bool killOrphans() {
  reapOrphans({});
  if (!queryChildStatus(P_ALL)) return false;
  for (const pid_t pid : listProcessIds()) {
    if (queryChildStatus(P_PID, pid)) kill(pid, SIGKILL);
  }
  return true;
}

ScriptProcess::ScriptProcess(Command command, int rank, Printer print)
    : rank_(rank), print_(std::move(print)) {
  std::array<FileDescriptor, 2> writeEnds;
  for (size_t i = 0; i < streams_.size(); ++i) {
    std::tie(streams_[i].pipe, writeEnds[i]) = makePipe();
    checkSyscall(fcntl(streams_[i].pipe.get(), F_SETFL, O_NONBLOCK), "fcntl");
  }
  FileDescriptor readEnd;
  std::tie(readEnd, parentDeathPipe_) = makePipe();
  command.parentDeathPipe = &readEnd;
  command.output = writeEnds.data();
  command.errorOutput = &writeEnds[1];
  process_ = Process::start(command);
  program_ = command.arguments.front();
}

void ScriptProcess::appendPollFds(std::vector<pollfd>& pollFds, bool canRead) const {
  if (exit_) return;
  if (!isReaped_) pollFds.push_back(process_->getPollFd());
  if (!canRead) return;
  for (const Stream& stream : streams_) pollFds.push_back({stream.pipe.get(), POLLIN});
}

void ScriptProcess::recordErrorLine(std::string_view line) {
  if (line.contains("Traceback (most recent call last)") && !line.contains("  ")) {
    // Chained exceptions print several tracebacks at once. A traceback from over a second ago
    // belongs to an exception that was handled, so discard it.
    if (!hasTraceback_ || getUnixSeconds() - failedAt_ > 1) {
      stderrTail_.clear();
      failedAt_ = getUnixSeconds();
    }
    hasTraceback_ = true;
  }
  stderrTail_.append(line).push_back('\n');
  if (stderrTail_.size() > kMaxErrorBytes)
    stderrTail_.erase(0, stderrTail_.size() - kMaxErrorBytes);
}

// Reads once from `stream`, and prints its complete lines. A carriage return also ends a line,
// because progress bars use it.
bool ScriptProcess::readFrom(Stream& stream, int outputFd) {
  if (!stream.pipe) return false;
  std::array<char, kMaxLineBytes> block{};
  const ssize_t count = read(stream.pipe.get(), block.data(), block.size());
  if (count > 0) stream.partialLine.append(block.data(), static_cast<size_t>(count));
  if (count == 0) stream.pipe = {};
  if ((count <= 0 && (exit_ || !stream.pipe)) || stream.partialLine.size() >= 2 * kMaxLineBytes) {
    stream.partialLine += '\n';
  }

  std::string lines;
  std::string_view rest = stream.partialLine;
  for (size_t end = 0; (end = rest.find_first_of("\r\n")) != std::string_view::npos;) {
    if (end > 0) lines += fmt::format("[rank {}] {}\n", rank_, rest.substr(0, end));
    if (end > 0 && outputFd == STDERR_FILENO) recordErrorLine(rest.substr(0, end));
    rest.remove_prefix(end + 1);
  }
  stream.partialLine = std::string(rest);
  if (!lines.empty()) print_(outputFd, lines);
  return count > 0;
}

void ScriptProcess::pollOutput(bool canRead) {
  if (exit_) return;
  pollfd ended = process_->getPollFd();
  if (!isReaped_ && poll(&ended, 1, 0) > 0) {
    // Kill the process group before reaping its leader, while the ID cannot have been reused.
    if (!isStopRequested_) kill(-pid(), SIGKILL);
    process_->wait();
    isReaped_ = true;
  }
  if (isReaped_ && (!isStopRequested_ || kill(-pid(), 0) < 0)) {
    exit_ = process_->wait();
    const bool isUncaught = exit_->code == 1 || isStopRequested_;
    if (!hasTraceback_ || !isUncaught) failedAt_ = getUnixSeconds();
  }
  if (!canRead && !exit_) return;
  for (const int outputFd : {STDOUT_FILENO, STDERR_FILENO}) {
    // Limit the reads, so that a process that prints continuously cannot starve the caller.
    for (int iteration = 0;
         iteration < 64 && readFrom(streams_[outputFd - STDOUT_FILENO], outputFd); ++iteration) {
    }
  }
}

void ScriptProcess::stop(int signal) {
  if (exit_) return;
  isStopRequested_ = true;
  // Immediately after fork, the child may not have created its process group yet.
  if (kill(-pid(), signal) < 0) process_->signal(signal);
  kill(-pid(), SIGCONT);  // A stopped process handles no signal until it is continued.
}

std::string ScriptProcess::describeFailure() const {
  constexpr double kRecentSeconds = 30;
  const bool hasJustRaised = hasTraceback_ && getUnixSeconds() - failedAt_ < kRecentSeconds;
  if (!exit_ || exit_->succeeded() || (isStopRequested_ && !hasJustRaised)) return "";
  if (exit_->code == ExitStatus::kCannotExecute && stderrTail_.empty()) {
    return fmt::format(
        "rank {} could not be started: the program '{}' was not found or is not executable", rank_,
        program_);
  }
  return fmt::format("rank {} {}\n{}", rank_, isStopRequested_ ? "failed" : exit_->describe(),
                     stderrTail_);
}

}  // namespace lockstep
