#include "python/script_collectives.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {

ScriptCollectives::ScriptCollectives()
    : thread_([this](const std::stop_token& stop) { sendKeepalives(stop); }) {}

void ScriptCollectives::open(Communicator& comm, Duration stallTimeout) {
  const std::scoped_lock lock(mutex_);
  comm_ = &comm;
  keepaliveInterval_ = stallTimeout / 4;
  lastActivityTime_ = Clock::now();
}

void ScriptCollectives::close() {
  const std::scoped_lock lock(mutex_);
  comm_ = nullptr;
}

const ScriptCollectives::Gathered* ScriptCollectives::allGather(ConstBytes local, int64_t tag,
                                                                bool isLast) {
  const std::scoped_lock lock(mutex_);
  if (comm_ == nullptr) return nullptr;
  const Gathered* result = &gathered_;
  try {
    gatherBytes(local, tag);
  } catch (const PeerLost&) {
    result = nullptr;
  }
  if (isLast || result == nullptr) comm_ = nullptr;
  return result;
}

void ScriptCollectives::gatherAnnouncements(Announcement local) {
  announcements_.assign(static_cast<size_t>(comm_->size()), local);
  comm_->allGather(asTypedSpan(std::as_writable_bytes(std::span(announcements_))));
  lastActivityTime_ = Clock::now();
}

void ScriptCollectives::gatherBytes(ConstBytes local, int64_t tag) {
  do {
    gatherAnnouncements({std::ssize(local), tag});
  } while (std::ranges::contains(announcements_, -1, &Announcement::size));

  gathered_.sizes.clear();
  for (const Announcement& announcement : announcements_) {
    if (announcement.tag != tag) {
      throw InputError(
          "ranks {} and {} made different collective calls; every worker must call evaluate, map "
          "and all_gather at the same steps, in the same order",
          comm_->rank(), gathered_.sizes.size());
    }
    gathered_.sizes.push_back(announcement.size);
  }
  const auto stride = static_cast<size_t>(std::ranges::max(gathered_.sizes));
  gathered_.data.resize(stride * gathered_.sizes.size());
  if (stride == 0) return;
  std::ranges::copy(local, &gathered_.data[stride * static_cast<size_t>(comm_->rank())]);
  comm_->allGather(asTypedSpan(gathered_.data));
}

void ScriptCollectives::sendKeepalives(const std::stop_token& stop) {
  constexpr Duration kPollInterval = 100ms;
  std::unique_lock lock(mutex_);
  while (
      !stopCondition_.wait_for(lock, stop, kPollInterval, [&] { return stop.stop_requested(); })) {
    if (comm_ == nullptr || Clock::now() - lastActivityTime_ < keepaliveInterval_) continue;
    try {
      gatherAnnouncements({.size = -1, .tag = 0});
    } catch (const std::exception&) {
      comm_ = nullptr;  // The communicator rethrows the exception in its next operation.
    }
  }
}

}  // namespace lockstep
