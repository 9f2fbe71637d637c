#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "collective/communicator.h"

namespace lockstep {

// An all-gather for the script's code between two steps, which a rank may enter arbitrarily late,
// for example after an export on rank 0. Until it does, its background thread sends keepalives to
// the waiting ranks, so that their stall timeout does not expire.
class ScriptCollectives {
 public:
  // The bytes that each rank has contributed.
  struct Gathered {
    std::vector<int64_t> sizes;   // By rank.
    std::vector<std::byte> data;  // Each rank's bytes, padded to the maximum size.
  };

  ScriptCollectives();

  // From this call until close(), no one else may use `comm`.
  void open(Communicator& comm, Duration stallTimeout);
  void close();

  // Returns null if the communicator has failed, which its next operation reports. Throws an
  // InputError unless all ranks pass the same `tag`. With `isLast`, it also calls close(), and
  // every other collective on the communicator must be preceded by such a call.
  const Gathered* allGather(ConstBytes local, int64_t tag, bool isLast);

 private:
  struct Announcement {
    int64_t size;  // -1 if the rank has not entered allGather yet.
    int64_t tag;
  };

  void gatherAnnouncements(Announcement local);
  void gatherBytes(ConstBytes local, int64_t tag);
  void sendKeepalives(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any stopCondition_;
  Communicator* comm_ = nullptr;
  Duration keepaliveInterval_{};
  TimePoint lastActivityTime_;
  std::vector<Announcement> announcements_;
  Gathered gathered_;
  std::jthread thread_;
};

}  // namespace lockstep
