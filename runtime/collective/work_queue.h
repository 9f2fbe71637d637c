#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace lockstep {

// Runs tasks in order on a thread of its own.
class WorkQueue {
 public:
  WorkQueue();

  std::future<void> push(std::packaged_task<void()> task);
  // Waits until every task has run, unless the caller is itself a task.
  void drain();

 private:
  void run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::packaged_task<void()>> tasks_;  // The front task stays queued while it runs.
  std::jthread thread_;
};

}  // namespace lockstep
