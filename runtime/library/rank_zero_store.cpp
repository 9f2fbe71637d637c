#include "library/rank_zero_store.h"

#include <arpa/inet.h>

#include <stdexcept>

#include "base/error.h"
#include "base/machine.h"

namespace lockstep {
namespace {

constexpr int kNoContent = 204;

bool isLoopbackAddress(const std::string& address) {
  in_addr parsed{};
  return address == "localhost" ||
         (address.starts_with("127.") && inet_pton(AF_INET, address.c_str(), &parsed) == 1);
}

// A host name often resolves to a loopback address, which other hosts cannot reach.
std::string getListenAddress(const std::string& address) {
  if (isLoopbackAddress(address)) return address;
  return isLoopbackAddress(getLocalAddressForPeer(address)) ? "0.0.0.0" : address;
}

}  // namespace

RankZeroStore::RankZeroStore(const ProcessGroup::Options& options)
    : timeout_(options.timeout),
      route_(fmt::format("/?rank={}&token={}&key=", options.rank, generateRandomToken())),
      client_(
          {http::Url(fmt::format("http://{}:{}", options.address, options.port)), options.secret}) {
  if (options.size == 1) return;
  const bool isSecretPublic =
      options.secret.empty() || options.secret == ProcessGroup::Options().secret;
  if (isSecretPublic && !isLoopbackAddress(options.address)) {
    throw std::invalid_argument(fmt::format(
        "the rendezvous address {} is not a loopback address, so the group needs its own secret; "
        "set LOCKSTEP_SECRET, or Options::secret, to the same random value on all ranks",
        options.address));
  }
  if (options.rank != 0) return;
  server_.emplace(getListenAddress(options.address), options.port,
                  http::Handlers{.admitRequest =
                                     [secret = options.secret](const http::Request& request) {
                                       return http::areSecretsEqual(request.bearerToken, secret);
                                     },
                                 .handle = std::bind_front(&RankZeroStore::serve, this)});
}

// A request with a body sets the key. Every request then long-polls for the key's value.
http::Response RankZeroStore::serve(const http::Request& request) {
  const std::string key = request.getQueryParameter("key");
  std::unique_lock lock(mutex_);
  const std::string token = request.getQueryParameter("token");
  if (rankTokens_.try_emplace(request.getQueryParameter("rank"), token).first->second != token) {
    // A new token means that this rank is already creating its next group on the same port. Make it
    // retry until that group's server has replaced this one.
    changed_.wait_for(lock, 10ms);
    return {kNoContent};
  }
  if (!request.body.empty()) values_[key] = request.body;
  changed_.notify_all();
  if (!changed_.wait_for(lock, 250ms, [&] { return values_.contains(key); })) return {kNoContent};
  return {.body = values_.at(key), .contentType = "text/plain"};
}

std::string RankZeroStore::call(const std::string& key, const std::string& value,
                                TimePoint deadline, const std::stop_token& stop) {
  for (Duration backoff = 500us; Clock::now() < deadline && !stop.stop_requested();) {
    const auto response = client_.post(route_ + http::percentEncode(key), value, 5s);
    if (!response) {
      // Rank 0 may not have started yet.
      std::this_thread::sleep_for(backoff = std::min<Duration>(2 * backoff, 200ms));
    } else if (response->status == 200) {
      return response->body;
    } else if (response->status != kNoContent) {
      throw InputError("the server at rank 0's address rejected the rendezvous request: {}",
                       http::getProblemDetail(*response));
    }
  }
  throw PeerLost(
      fmt::format("rendezvous timed out waiting for the key '{}'; not all ranks joined", key));
}

void RankZeroStore::set(const std::string& key, const std::string& value) {
  call(key, value, Clock::now() + timeout_, {});
}

std::string RankZeroStore::get(const std::string& key, TimePoint deadline, std::stop_token stop) {
  return call(key, "", deadline, stop);
}

}  // namespace lockstep
