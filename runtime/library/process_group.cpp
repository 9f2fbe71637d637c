#include <charconv>
#include <stdexcept>

#include "base/error.h"
#include "base/process.h"
#include "library/group_state.h"
#include "protocol/messages.h"

namespace lockstep {
namespace {

TypedSpan toTypedSpan(Buffer buffer) {
  for (uint8_t index = 0;; ++index) {
    const auto type = static_cast<DType>(index);
    const bool matches = visitDType(type, [&]<typename T>(T) {
      return sizeof(T) == buffer.width && std::is_floating_point_v<T> == buffer.isFloat &&
             std::is_signed_v<T> == buffer.isSigned;
    });
    if (matches) return {static_cast<std::byte*>(buffer.data), buffer.count, type};
    if (type == DType::U64) {
      throw std::invalid_argument(
          fmt::format("collectives do not support this {}-byte element type", buffer.width));
    }
  }
}

int validateRank(int rank, int size, bool isAllowed = true) {
  if (rank >= 0 && rank < size && isAllowed) return rank;
  throw std::invalid_argument(fmt::format(
      "rank {} is invalid: expected a rank in [0, {}), and a different rank for send or receive",
      rank, size));
}

int getIntegerEnv(const char* name, const std::string& defaultValue) {
  const std::string text = getEnvOr(name, defaultValue);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size()) return number;
  throw std::invalid_argument(fmt::format("{} must be an integer, not '{}'", name, text));
}

}  // namespace

ProcessGroup::State::State(const Options& options)
    : store(options),
      group(store, {validateRank(options.rank, options.size), options.size, options.timeout,
                    options.address}) {}

void ProcessGroup::State::runWithTelemetry(Communicator& communicator,
                                           const std::function<void(Communicator&)>& operation) {
  const uint64_t bytesBefore = communicator.bytesSent();
  const TimePoint startTime = Clock::now();
  operation(communicator);
  const auto total = statistics.lock();
  *total = {total->operations + 1, total->bytesSent + communicator.bytesSent() - bytesBefore,
            total->seconds + toSeconds(Clock::now() - startTime)};
}

void ProcessGroup::State::runOperation(const std::function<void(Communicator&)>& operation) {
  if (group.communicator.size() == 1) return operation(group.communicator);
  runWithTelemetry(group.communicator, operation);
}

ProcessGroup ProcessGroup::fromEnvironment() {
  const Options defaults;
  // If this variable is True, torchrun's TCPStore already listens on MASTER_PORT, so use the next
  // port.
  const int portOffset = getEnvOr("TORCHELASTIC_USE_AGENT_STORE", "") == "True" ? 1 : 0;
  const std::string secret = getEnvOr(kSecretEnvVar, defaults.secret);
  // torchrun sets MASTER_ADDR to the host's name even if all ranks are on that host. Use loopback
  // in that case, because the default secret is rejected for any other address.
  const bool usesLoopback =
      secret == defaults.secret && getEnvOr("LOCAL_WORLD_SIZE", "") == getEnvOr("WORLD_SIZE", "1");
  return ProcessGroup(
      {.rank = getIntegerEnv("RANK", "0"),
       .size = getIntegerEnv("WORLD_SIZE", "1"),
       .address = usesLoopback ? defaults.address : getEnvOr("MASTER_ADDR", defaults.address),
       .port = getIntegerEnv("MASTER_PORT", std::to_string(defaults.port)) + portOffset,
       .secret = secret});
}

ProcessGroup::ProcessGroup(const Options& options) : state_(std::make_unique<State>(options)) {}
ProcessGroup::ProcessGroup(ProcessGroup&&) noexcept = default;
ProcessGroup::~ProcessGroup() = default;

int ProcessGroup::rank() const {
  return state_->group.communicator.rank();
}

int ProcessGroup::size() const {
  return state_->group.communicator.size();
}

void ProcessGroup::allReduce(Buffer values, ReduceOp op) {
  state_->runOperation(
      [&](Communicator& comm) { comm.allReduce(toTypedSpan(values), static_cast<Reduction>(op)); });
}

void ProcessGroup::broadcast(Buffer values, int root) {
  state_->runOperation(
      [&](Communicator& comm) { comm.broadcast(toTypedSpan(values), validateRank(root, size())); });
}

void ProcessGroup::allGather(Buffer values) {
  state_->runOperation([&](Communicator& comm) { comm.allGather(toTypedSpan(values)); });
}

void ProcessGroup::reduceScatter(Buffer values, ReduceOp op) {
  state_->runOperation([&](Communicator& comm) {
    comm.reduceScatter(toTypedSpan(values), static_cast<Reduction>(op));
  });
}

void ProcessGroup::barrier() {
  state_->runOperation([&](Communicator& comm) { comm.barrier(); });
}

void ProcessGroup::send(Buffer values, int to) {
  state_->runOperation([&](Communicator& comm) {
    comm.send(toTypedSpan(values), validateRank(to, size(), to != rank()));
  });
}

void ProcessGroup::receive(Buffer values, int from) {
  state_->runOperation([&](Communicator& comm) {
    comm.receive(toTypedSpan(values), validateRank(from, size(), from != rank()));
  });
}

Statistics ProcessGroup::statistics() const {
  return *state_->statistics.lock();
}

std::vector<Statistics> ProcessGroup::statisticsByRank() {
  std::vector<Statistics> all(static_cast<size_t>(size()), statistics());
  state_->runOperation([&](Communicator& comm) {
    comm.allGather(asTypedSpan(std::as_writable_bytes(std::span(all))));
  });
  return all;
}

Statistics ProcessGroup::totalStatistics() {
  Statistics total;
  for (const auto& [operations, bytesSent, seconds] : statisticsByRank()) {
    total = {total.operations + operations, total.bytesSent + bytesSent, total.seconds + seconds};
  }
  return total;
}

}  // namespace lockstep
