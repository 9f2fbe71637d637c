#include "rendezvous/membership.h"

#include <algorithm>
#include <limits>

#include "base/log.h"

namespace lockstep {
namespace {

// A longer interval between ticks means that the coordinator itself was paused.
constexpr Duration kMaxTickInterval = 300ms;
constexpr Duration kMaxQuarantine = 300s;
constexpr int64_t kAnyStep = std::numeric_limits<int64_t>::max();

}  // namespace

template <typename Predicate>
bool Membership::anyWorker(const Predicate& predicate) const {
  return std::ranges::any_of(workers_, [&](const auto& entry) { return predicate(entry.second); });
}

void Membership::setStatus(MemberState& state, Status status) const {
  state.status = status;
  state.statusSince = uptime_;
  state.reportedUnreachableAt.reset();
}

void Membership::setCheckpoint(StateVersion latest) {
  checkpoint_ = latest;
  if (latest.exists()) markHadCheckpoint();
}

void Membership::addWorker(WorkerId worker) {
  workers_[worker] = {.statusSince = uptime_, .lastReportAt = uptime_, .info = {.worker = worker}};
}

void Membership::adoptWorker(WorkerId worker, Duration reconnectTimeout) {
  addWorker(worker);
  workers_[worker].lastReportAt += reconnectTimeout;
  // A worker outside the stored generation holds no committed step after that
  // generation's start step, because mustWaitForOthers() would otherwise have kept the generation
  // from forming without it.
  workers_[worker].maxCommittedStep = generation_.start.step;
  const auto member = std::ranges::find(generation_.members, worker, &MemberInfo::worker);
  if (member != generation_.members.end()) promoteToMember(*member);
}

void Membership::resetStartupTimeout(WorkerId worker) {
  if (workers_.contains(worker) && !workers_.at(worker).hasReported) addWorker(worker);
}

void Membership::promoteToMember(const MemberInfo& member) {
  MemberState& state = workers_.at(member.worker);
  setStatus(state, Status::Member);
  state.info = member;
  state.hasReported = true;
  state.maxCommittedStep = kAnyStep;
}

bool Membership::isIntact() const {
  const auto memberCount = std::ranges::count(
      workers_, Status::Member, [](const auto& entry) { return entry.second.status; });
  return memberCount > 0 && memberCount == std::ssize(generation_.members);
}

bool Membership::hasMember() const {
  return anyWorker([](const MemberState& state) { return state.status == Status::Member; });
}

bool Membership::isDraining() const {
  return !hasMember() && anyWorker([](const MemberState& state) { return state.isDraining; });
}

bool Membership::isRendezvousOpen(int64_t generation) const {
  // The rendezvous store is in memory, so a generation formed before a restart has lost its keys.
  return isFormedSinceRestart_ && generation == generation_.number && isIntact();
}

std::optional<std::string> Membership::findUnresponsiveReason(const MemberState& state) const {
  if (state.status == Status::Unresponsive) return std::nullopt;
  if (uptime_ - state.lastReportAt >= config_.heartbeatTimeout) {
    return "has sent no heartbeat for " + formatSeconds(toSeconds(config_.heartbeatTimeout));
  }
  if (state.status != Status::Member) return std::nullopt;
  if (state.reportedUnreachableAt &&
      uptime_ - *state.reportedUnreachableAt >= config_.heartbeatTimeout) {
    return "is unreachable from its peers";
  }
  if (uptime_ - lastIntactAt_ >= config_.stallTimeout) {
    return "has not rejoined within sync.stallTimeoutSeconds";
  }
  return std::nullopt;
}

std::vector<std::string> Membership::tick(TimePoint now) {
  uptime_ += std::min(now - lastTick_.value_or(now), kMaxTickInterval);
  lastTick_ = now;
  if (isIntact()) lastIntactAt_ = uptime_;
  std::vector<std::string> messages;
  for (auto& [worker, state] : workers_) {
    if (const std::optional<std::string> reason = findUnresponsiveReason(state)) {
      setStatus(state, Status::Unresponsive);
      if (state.hasReported) {
        messages.push_back(fmt::format("{} {}, and is evicted", describe(worker), *reason));
      }
    }
  }
  return messages;
}

Membership::MemberState* Membership::recordReport(const WorkerReport& report) {
  const auto found = workers_.find(report.worker);
  if (found == workers_.end()) return nullptr;
  MemberState& state = found->second;
  state.lastReportAt = uptime_;
  state.hasReported = true;
  if (report.finished.step > 0) {
    state.minStateStep = std::max(state.minStateStep, report.finished.step);
  }
  return &state;
}

HeartbeatAction Membership::handleHeartbeat(const Heartbeat& heartbeat) {
  MemberState* state = recordReport(heartbeat.report);
  if (state == nullptr) return HeartbeatAction::Abort;
  state->isDraining = state->isDraining || heartbeat.isDraining;
  if (state->status == Status::Unresponsive && state->info.sequenceNumber == 0) {
    setStatus(*state, Status::Starting);
  }

  if (config_.isJobFinished || heartbeat.generation != generation_.number || !isIntact()) {
    return HeartbeatAction::Abort;
  }
  const bool shouldReconfigure =
      isReconfigureRequested_ || anyWorker([&](const MemberState& other) {
        return other.status == Status::Member ? other.isDraining : isEligible(other);
      });
  return shouldReconfigure ? HeartbeatAction::Reconfigure : HeartbeatAction::Continue;
}

void Membership::handleJoin(const JoinRequest& join) {
  const MemberInfo& request = join.member;
  MemberState* state = recordReport(join.report);
  if (state == nullptr || request.sequenceNumber <= state->info.sequenceNumber) return;
  state->info = request;
  state->isDraining = state->isDraining || request.isDraining;
  if (state->status == Status::Member) {
    // The worker has not yet received the response that makes it a member.
    if (request.lastGeneration < generation_.number) return;
    const auto unreachable =
        request.unreachablePeer ? workers_.find(*request.unreachablePeer) : workers_.end();
    if (unreachable != workers_.end()) {
      unreachableReports_.push_back({request.worker, unreachable->first});
      unreachable->second.reportedUnreachableAt =
          unreachable->second.reportedUnreachableAt.value_or(uptime_);
    }
  }
  if (state->status == Status::Waiting) return;
  setStatus(*state, Status::Waiting);
  state->minStateStep = request.version.step;
  state->maxCommittedStep = std::min(state->maxCommittedStep, request.version.step);
  boundPeerCommittedSteps(request);
}

// Lowers maxCommittedStep for the members of the generation that `rejoined` has left. A step is
// committed only once all members hold its resulting state, so that generation committed
// no step later than rejoined.version.step.
void Membership::boundPeerCommittedSteps(const MemberInfo& rejoined) {
  if (std::ranges::count(generation_.members, rejoined.worker, &MemberInfo::worker) == 0) return;
  for (const MemberInfo& member : generation_.members) {
    const auto peer = workers_.find(member.worker);
    if (peer == workers_.end()) continue;
    int64_t& bound = peer->second.maxCommittedStep;
    bound = std::min(bound, std::max(generation_.start.step, rejoined.version.step));
  }
}

bool Membership::isEligible(const MemberState& state) const {
  return state.status == Status::Waiting && !state.isDraining && state.quarantinedUntil <= uptime_;
}

std::vector<std::string> Membership::resolveUnreachableReports() {
  if (hasMember()) return {};
  // Of two workers, the one with the greater priority is quarantined. The criteria are, in order:
  // it is not the only holder of a committed step, it was reported unreachable more often, it has
  // the older state, and it has the higher worker ID.
  const auto getEvictionPriority = [&](const MemberState& state, const MemberState& other) {
    return std::tuple(
        other.minStateStep >= state.maxCommittedStep,
        std::ranges::count(unreachableReports_, state.info.worker, &UnreachableReport::unreachable),
        other.info.version, state.info.worker);
  };
  std::vector<std::string> messages;
  for (const UnreachableReport& report : unreachableReports_) {
    if (!workers_.contains(report.reporter) || !workers_.contains(report.unreachable)) continue;
    MemberState* retained = &workers_.at(report.reporter);
    MemberState* evicted = &workers_.at(report.unreachable);
    if (!isEligible(*retained) || !isEligible(*evicted)) continue;
    if (getEvictionPriority(*retained, *evicted) > getEvictionPriority(*evicted, *retained)) {
      std::swap(retained, evicted);
    }
    messages.push_back(
        fmt::format("{} and {} cannot reach each other; the first is quarantined for {}",
                    describe(evicted->info.worker), describe(retained->info.worker),
                    formatSeconds(toSeconds(evicted->nextQuarantine))));
    evicted->quarantinedUntil = uptime_ + evicted->nextQuarantine;
    evicted->nextQuarantine = std::min(2 * evicted->nextQuarantine, kMaxQuarantine);
  }
  unreachableReports_.clear();
  return messages;
}

bool Membership::mustWaitForOthers(const Generation& next) const {
  // On a cold start, waiting delays no training, so it is cheaper to start once with all workers.
  const bool isColdStart =
      std::ranges::none_of(next.members, &StateVersion::exists, &MemberInfo::version);
  return anyWorker([&](const MemberState& state) {
    if (state.status == Status::Member) return true;
    if (state.maxCommittedStep > next.start.step && !config_.isStateSharded) return true;
    return isColdStart && state.status == Status::Starting &&
           uptime_ - state.statusSince < config_.stallTimeout;
  });
}

// Returns whether `state` is a draining worker that must write a checkpoint together with its
// peers, because none of them holds the full state. Each worker gets one attempt.
bool Membership::hasUnsavedShard(const MemberState& state) const {
  const bool hasAttempted =
      generation_.isForCheckpoint() && state.info.lastGeneration == generation_.number;
  return config_.isStateSharded && state.status == Status::Waiting && state.isDraining &&
         state.info.version.step > checkpoint_.step && !isIntact() && !hasAttempted;
}

// Returns the members of the next generation, or none if too few workers are ready.
std::vector<MemberInfo> Membership::selectMembers() const {
  const bool isForCheckpoint =
      anyWorker([this](const MemberState& state) { return hasUnsavedShard(state); });
  std::vector<MemberInfo> members;
  for (const auto& [worker, state] : workers_) {
    const bool hasState = state.status == Status::Waiting && state.info.version.exists();
    if (isForCheckpoint ? !hasState : !isEligible(state)) continue;
    members.push_back(state.info);
    members.back().isDraining = state.isDraining;
  }
  if (!isForCheckpoint && std::ssize(members) < config_.minWorkerCount) members.clear();
  return members;
}

bool Membership::formGeneration(const std::function<void(const Generation&)>& store) {
  isStateLost_ = false;
  if (config_.isJobFinished) return false;
  Generation next{
      .number = generation_.number + 1, .members = selectMembers(), .source = StateSource::Member};
  if (next.members.empty()) return false;

  const auto source = std::ranges::max_element(next.members, {}, &MemberInfo::version);
  next.sourceRank = static_cast<int>(source - next.members.begin());
  next.start = source->version;
  if (checkpoint_.step > next.start.step) {
    next.source = StateSource::Checkpoint;
    next.start = checkpoint_;
  } else if (!next.start.exists()) {
    next.source = StateSource::Fresh;
    next.start = {0, next.number};
  }
  if (mustWaitForOthers(next)) return false;
  isStateLost_ = next.source == StateSource::Fresh && hadCheckpoint_;
  if (isStateLost_) return false;

  store(next);
  generation_ = std::move(next);
  for (const MemberInfo& member : generation_.members) promoteToMember(member);
  isFormedSinceRestart_ = true;
  isReconfigureRequested_ = false;
  lastIntactAt_ = uptime_;

  return true;
}

bool Membership::isStepReplicatedOrCheckpointed(int64_t step) const {
  return step <= checkpoint_.step || anyWorker([&](const MemberState& state) {
           return state.status != Status::Unresponsive && !state.isDraining &&
                  state.minStateStep >= step;
         });
}

// Returns whether `draining` must write the checkpoint. Only the draining worker with the latest
// state (then the lowest ID) does, and only once all members have left the generation, because a
// member may still hold a later state.
bool Membership::mustWriteCheckpoint(const MemberState& draining) const {
  return !anyWorker([&](const MemberState& other) {
    return other.status == Status::Member ||
           (other.status == Status::Waiting && other.isDraining &&
            std::tie(other.info.version, draining.info.worker) >
                std::tie(draining.info.version, other.info.worker));
  });
}

JoinAction Membership::getJoinAction(WorkerId worker) const {
  const auto found = workers_.find(worker);
  if (found == workers_.end() || config_.isJobFinished) return JoinAction::Exit;
  const MemberState& state = found->second;
  if (state.status == Status::Member) return JoinAction::Train;
  if (state.status != Status::Waiting || !state.isDraining) return JoinAction::Wait;
  if (hasUnsavedShard(state)) return JoinAction::Wait;
  if (isStepReplicatedOrCheckpointed(state.info.version.step)) return JoinAction::Exit;
  return mustWriteCheckpoint(state) ? JoinAction::Save : JoinAction::Wait;
}

std::map<WorkerId, Membership::MemberHealth> Membership::getMemberHealth() const {
  std::map<WorkerId, MemberHealth> result;
  for (const auto& [worker, state] : workers_) {
    MemberHealth& health = result[worker];
    health.isDraining = state.isDraining;
    if (state.status != Status::Unresponsive) continue;
    health = {.isUnresponsive = true,
              .isSafeToKill =
                  config_.isJobFinished || isStepReplicatedOrCheckpointed(state.maxCommittedStep),
              .isStallTimeoutExceeded = uptime_ - state.statusSince >= config_.stallTimeout};
  }
  return result;
}

}  // namespace lockstep
