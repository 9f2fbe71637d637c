#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <ranges>
#include <string>
#include <type_traits>
#include <vector>

namespace lockstep {

enum class ReduceOp : uint8_t { Sum, Average, Max, Min };

// A non-owning view of contiguous numbers in host memory, such as a vector, an array or a span.
struct Buffer {
  template <std::ranges::contiguous_range Range, typename T = std::ranges::range_value_t<Range>>
    requires std::is_arithmetic_v<T> && (sizeof(T) <= 8) && (!std::is_same_v<T, bool>)
  Buffer(Range&& values)
      : data(std::ranges::data(values)),
        count(std::ranges::size(values)),
        width(sizeof(T)),
        isFloat(std::is_floating_point_v<T>),
        isSigned(std::is_signed_v<T>) {}

  void* data;
  size_t count;
  size_t width;  // The element size in bytes.
  bool isFloat;
  bool isSigned;
};

struct Statistics {
  uint64_t operations = 0;
  uint64_t bytesSent = 0;
  double seconds = 0;  // This includes the time spent waiting for peers.
};

// A group of processes that run collectives. They use shared memory if all are on one host, and
// unencrypted TCP otherwise.
//
// All ranks must make the same calls in the same order with the same sizes, and get bitwise
// identical results. The class is not thread-safe. An out-of-range rank throws
// std::invalid_argument. If a peer dies or times out, the call and all later calls throw
// std::runtime_error.
class ProcessGroup {
 public:
  struct Options {
    int rank = 0;
    int size = 1;
    // Rank 0 listens on this address and port for the rendezvous.
    std::string address = "127.0.0.1";
    int port = 29500;
    // Any process that knows the secret and can reach the port can join. Unless `address` is a
    // loopback address, the constructor throws std::invalid_argument for the default or for "".
    std::string secret = "lockstep";
    std::chrono::milliseconds timeout = std::chrono::minutes(5);
  };

  // Reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which Lockstep and torchrun set, and
  // LOCKSTEP_SECRET. Without RANK and WORLD_SIZE, the group has one rank.
  static ProcessGroup fromEnvironment();

  // Blocks until all ranks have joined.
  explicit ProcessGroup(const Options& options);
  ProcessGroup(ProcessGroup&&) noexcept;
  ~ProcessGroup();

  int rank() const;
  int size() const;
  bool isFirst() const { return rank() == 0; }

  // All collectives operate in place.
  void allReduce(Buffer values, ReduceOp op = ReduceOp::Sum);
  void broadcast(Buffer values, int root = 0);
  // Rank r owns the elements from count * r / size() up to the start of the next rank's slice.
  // allGather copies each slice from its owner. reduceScatter leaves the result only in the owner's
  // slice.
  void allGather(Buffer values);
  void reduceScatter(Buffer values, ReduceOp op = ReduceOp::Sum);
  void barrier();
  // send() may block until the matching receive().
  void send(Buffer values, int to);
  void receive(Buffer values, int from);

  // statistics() covers this rank, including its GradientQueues. statisticsByRank() and
  // totalStatistics() are collective.
  Statistics statistics() const;
  std::vector<Statistics> statisticsByRank();
  Statistics totalStatistics();

 private:
  friend class GradientQueue;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace lockstep
