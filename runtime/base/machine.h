#pragma once

#include <cstddef>
#include <string>

namespace lockstep {

// Returns the number of cores that this process may use, given its CPU affinity and cgroup quota.
int getUsableCoreCount();

// Migrates the calling thread to another allowed core, and then restores its CPU affinity.
void migrateToAnotherCore();

// Returns the smaller of the host's physical memory and the cgroup's memory limit.
size_t getUsableMemoryBytes();

// Returns an ID that is equal for processes that share a kernel and a network namespace. Such
// processes can use the shared-memory backend.
std::string getHostIdentity();

std::string getHostName();
// Returns the local IPv4 address of the route to `host`. Throws Unavailable if `host` does not
// resolve.
std::string getLocalAddressForPeer(const std::string& host);
// Returns a TCP port that is currently unused on `address`, or 0 if binding fails.
int findFreePort(const std::string& address);
// Returns the first IPv4 address of a running, non-loopback interface. Throws Unavailable if there
// is none.
std::string findExternalAddress();

// Returns `digitCount` hexadecimal digits from the kernel's CSPRNG, suitable for use as a secret.
std::string generateRandomToken(size_t digitCount = 32);

}  // namespace lockstep
