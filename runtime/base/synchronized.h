#pragma once

#include <mutex>
#include <utility>

namespace lockstep {

// Wraps a value that is accessible only while its mutex is held.
template <typename T>
class Synchronized {
 public:
  class Access {
   public:
    explicit Access(Synchronized& owner) : lock_(owner.mutex_), value_(owner.value_) {}
    T& operator*() const { return value_; }
    T* operator->() const { return &value_; }

   private:
    std::scoped_lock<std::mutex> lock_;
    T& value_;
  };

  explicit Synchronized(T value = {}) : value_(std::move(value)) {}

  Access lock() { return Access(*this); }

 private:
  std::mutex mutex_;
  T value_;
};

}  // namespace lockstep
