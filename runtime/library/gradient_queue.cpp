#include "lockstep/gradient_queue.h"

#include <condition_variable>
#include <stdexcept>

#include "base/error.h"
#include "library/group_state.h"

namespace lockstep {

class GradientQueue::State {
 public:
  State(ProcessGroup::State& group, size_t maxInFlight)
      : maxInFlight_(maxInFlight), group_(group), comm_(group.group.communicator.split(0)) {
    comm_->disableTelemetry();
    comm_->barrier();
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  ~State() {
    if (inFlight() > 0) comm_->abort();
  }

  Ticket submit(std::span<float> gradient, int priority) {
    std::unique_lock lock(mutex_);
    waitUntil(lock, std::nullopt, [&] { return unfinished_.size() < maxInFlight_; });
    unfinished_[nextTicket_] = {gradient, priority};
    changed_.notify_all();
    return nextTicket_++;
  }

  bool wait(std::optional<Ticket> ticket, Timeout timeout) {
    std::unique_lock lock(mutex_);
    if (ticket >= nextTicket_) {
      throw std::invalid_argument(fmt::format("ticket {} was not issued by this queue", *ticket));
    }
    return waitUntil(lock, timeout,
                     [&] { return ticket ? !unfinished_.contains(*ticket) : unfinished_.empty(); });
  }

  size_t inFlight() {
    const std::scoped_lock lock(mutex_);
    return unfinished_.size();
  }

 private:
  struct Entry {
    std::span<float> gradient;
    int priority;
  };

  template <typename Condition>
  bool waitUntil(std::unique_lock<std::mutex>& lock, Timeout timeout, const Condition& condition) {
    const TimePoint deadline =
        Clock::now() + std::min<Duration>(timeout.value_or(876000h), 876000h);
    const bool isSatisfied =
        changed_.wait_until(lock, deadline, [&] { return failure_ || condition(); });
    if (failure_) std::rethrow_exception(failure_);
    return isSatisfied;
  }

  // Rank 0 picks the next gradient and broadcasts its ticket. All ranks have finished the same
  // tickets, so maxInFlight_ cannot block a rank from submitting the chosen ticket, and waiting for
  // that ticket cannot deadlock.
  void run(const std::stop_token& stop) try {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !unfinished_.empty(); })) {
      Ticket chosen = std::ranges::max_element(unfinished_, {}, [](const auto& entry) {
                        return entry.second.priority;
                      })->first;
      lock.unlock();
      comm_->broadcast(std::span(&chosen, 1), 0);
      lock.lock();
      if (!changed_.wait(lock, stop, [&] { return unfinished_.contains(chosen); })) return;
      const std::span<float> gradient = unfinished_.at(chosen).gradient;
      lock.unlock();
      average(gradient);
      lock.lock();
      unfinished_.erase(chosen);
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    changed_.notify_all();
  }

  void average(std::span<float> gradient) {
    group_.runWithTelemetry(
        *comm_, [&](Communicator& comm) { comm.allReduce(gradient, Reduction::Average); });
  }

  size_t maxInFlight_;
  ProcessGroup::State& group_;
  std::unique_ptr<Communicator> comm_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::map<Ticket, Entry> unfinished_;
  Ticket nextTicket_ = 0;
  std::exception_ptr failure_;
  std::jthread thread_;
};

GradientQueue::GradientQueue(ProcessGroup& group, size_t maxInFlight) {
  if (maxInFlight == 0) throw std::invalid_argument("maxInFlight must be at least 1, got 0");
  state_ = std::make_unique<State>(*group.state_, maxInFlight);
}

GradientQueue::~GradientQueue() = default;

GradientQueue::Ticket GradientQueue::submit(std::span<float> gradient, int priority) {
  return state_->submit(gradient, priority);
}

bool GradientQueue::wait(Ticket ticket, Timeout timeout) {
  return state_->wait(ticket, timeout);
}

bool GradientQueue::waitForAll(Timeout timeout) {
  return state_->wait(std::nullopt, timeout);
}

size_t GradientQueue::inFlight() const {
  return state_->inFlight();
}

}  // namespace lockstep
