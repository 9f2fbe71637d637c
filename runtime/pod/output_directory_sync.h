#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "coordinator_client/output_directory.h"

namespace lockstep {

// Synchronizes the pod-local output directory of spec.command with the copy that the Lockstep
// server stores, for a job without an output PVC. An attempt is one start of the command on all
// pods.
class OutputDirectorySync {
 public:
  OutputDirectorySync(const http::Endpoint& coordinator, Path directory);

  // Poll this before an attempt. It returns true once the directory matches the server's copy,
  // which a different pod may have written as rank 0 of the previous attempt.
  bool isDownloaded(int64_t attempt) { return isDone(downloadTask_, attempt); }

  // Poll this after an attempt's processes have exited. It returns true once their files are
  // uploaded.
  bool isFlushed(int64_t attempt) { return isDone(flushTask_, attempt); }

 private:
  struct FileVersion {
    uint64_t bytes = 0;
    std::filesystem::file_time_type writeTime;
    std::string linkTarget;  // Set only for a symbolic link; see protocol/symbolic_links.h.

    auto operator<=>(const FileVersion&) const = default;
  };

  // Tracks the last attempt for which a transfer was requested, and for which one completed.
  struct Task {
    int64_t requestedAttempt = 0;
    int64_t completedAttempt = 0;

    bool isPending() const { return requestedAttempt != completedAttempt; }
  };

  bool isDone(Task& task, int64_t attempt);
  Path getTemporaryFile() const;
  std::map<std::string, FileVersion> scanFiles() const;
  void downloadAll();
  bool uploadFile(const std::string& name, const FileVersion& version);
  void uploadChanges(bool haveProcessesExited);
  void run(const std::stop_token& stop);

  CoordinatorClient client_;
  Path directory_;
  std::map<std::string, FileVersion> uploaded_;
  std::map<std::string, FileVersion> lastSeen_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  Task downloadTask_;
  Task flushTask_;
  std::jthread thread_;
};

}  // namespace lockstep
