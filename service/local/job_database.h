#pragma once

#include <memory>
#include <mutex>

#include "controller/platform.h"

namespace SQLite {
class Database;
}

namespace lockstep {

// Identifies the local process that acts as a pod, so that a restarted `lockstep serve` can adopt
// it.
struct PodRecord {
  int number = 0;
  int pid = 0;
  std::string startTime;
  std::string serviceUrl;  // The pod expects its coordinator at this URL.
};

// Stores the jobs that run on this machine in SQLite. A change is durable when its call returns,
// and a failure throws an InputError. Thread-safe.
class JobDatabase {
 public:
  // If `file` is empty, the database is in memory.
  explicit JobDatabase(const Path& file);
  ~JobDatabase();

  std::vector<JobRecord> listJobs();
  void insertJob(const JobRecord& job);
  void deleteJob(const std::string& uid);
  void storeManifest(const std::string& uid, const Manifest& manifest, DeletionState deletionState);
  void storeGeneration(const std::string& uid, const Generation& generation);
  void storeState(const std::string& uid, const ControllerState& state, const JobStatus& status);

  std::vector<PodRecord> listPods(const std::string& uid);
  void insertPod(const std::string& uid, const PodRecord& pod);
  void deletePod(const std::string& uid, int number);

 private:
  template <typename Action>
  auto runLocked(const Action& action);
  // Runs one SQL statement, and returns the number of changed rows.
  template <typename... Values>
  int execute(const char* sql, const Values&... values);

  std::string name_;
  std::mutex mutex_;
  std::unique_ptr<SQLite::Database> database_;
};

}  // namespace lockstep
