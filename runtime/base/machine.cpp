#include "base/machine.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sched.h>
#include <sys/random.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {
namespace {

// Returns the directories of this process's cgroup and all its ancestors, for cgroup v1 and v2.
std::vector<Path> listCgroupDirectories(std::string_view controller) {
  std::vector<Path> directories;
  std::ifstream memberships("/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (getline(memberships, id, ':') && getline(memberships, controllers, ':') &&
         getline(memberships, group)) {
    const bool applies =
        controllers.empty() || ("," + controllers + ",").contains(fmt::format(",{},", controller));
    if (!applies) continue;
    directories.push_back(Path("/sys/fs/cgroup") / controllers);
    for (const Path& part : Path(group).relative_path())
      directories.push_back(directories.back() / part);
  }
  return directories;
}

sockaddr_in getSocketAddress(const FileDescriptor& socket) {
  sockaddr_in address{};
  socklen_t length = sizeof address;
  checkSyscall(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length),
               "getsockname");
  return address;
}

}  // namespace

int getUsableCoreCount() {
  cpu_set_t allowed;
  checkSyscall(sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
  long cores = CPU_COUNT(&allowed);
  for (const Path& directory : listCgroupDirectories("cpu")) {
    long quota = 0;
    long period = 0;
    std::ifstream(directory / "cpu.max") >> quota >> period;
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, std::max(quota / period, 1L));
  }
  return static_cast<int>(cores);
}

void migrateToAnotherCore() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) < 0) return;
  cpu_set_t otherCores = allowed;
  CPU_CLR(sched_getcpu(), &otherCores);
  if (sched_setaffinity(0, sizeof otherCores, &otherCores) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

size_t getUsableMemoryBytes() {
  struct sysinfo systemInfo{};
  checkSyscall(sysinfo(&systemInfo), "sysinfo");
  size_t bytes = systemInfo.totalram * systemInfo.mem_unit;
  for (const Path& directory : listCgroupDirectories("memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (size_t limit = 0; std::ifstream(directory / file) >> limit)
        bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

std::string getHostIdentity() {
  std::string bootId;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> bootId;
  return bootId + "/" + std::filesystem::read_symlink("/proc/self/ns/net").string();
}

std::string getHostName() {
  std::array<char, 256> name{};
  checkSyscall(gethostname(name.data(), name.size() - 1), "gethostname");
  return name.data();
}

// Connecting a UDP socket selects the route and the source address without sending a packet.
std::string getLocalAddressForPeer(const std::string& host) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* results = nullptr;
  if (const int code = getaddrinfo(host.c_str(), "9", &hints, &results); code != 0) {
    throw Unavailable("cannot resolve {}: {}", host, gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> target(results, freeaddrinfo);
  const FileDescriptor probe(checkSyscall(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket"));
  checkSyscall(connect(probe.get(), target->ai_addr, target->ai_addrlen), "connect");
  return inet_ntoa(getSocketAddress(probe).sin_addr);
}

int findFreePort(const std::string& address) {
  const FileDescriptor probe(
      checkSyscall(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  const sockaddr_in anyPort{.sin_family = AF_INET, .sin_addr = {inet_addr(address.c_str())}};
  if (bind(probe.get(), reinterpret_cast<const sockaddr*>(&anyPort), sizeof anyPort) < 0) return 0;
  return ntohs(getSocketAddress(probe).sin_port);
}

std::string findExternalAddress() {
  ifaddrs* first = nullptr;
  checkSyscall(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
    return inet_ntoa(reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr);
  }
  throw Unavailable(
      "this host has no running, non-loopback IPv4 interface that peers could connect to");
}

std::string generateRandomToken(size_t digitCount) {
  std::vector<unsigned char> bytes(digitCount / 2);
  checkSyscall(getentropy(bytes.data(), bytes.size()), "getentropy");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

}  // namespace lockstep
