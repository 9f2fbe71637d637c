// Tests of the workarounds in gloo_connection.cpp.

#include <sys/socket.h>

#include <gloo/transport/tcp/address.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "collective/gloo/gloo_connection.h"
#include "support/workers.h"

namespace lockstep {
namespace {

int getSendBufferBytes(const FileDescriptor& socket) {
  int bytes = 0;
  socklen_t length = sizeof bytes;
  checkSyscall(getsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &bytes, &length), "getsockopt");
  return bytes;
}

// One end of a connection between two test workers.
struct GlooEndpoint {
  explicit GlooEndpoint(const TestWorker& worker)
      : context("127.0.0.1", worker.rank, 2), connection(std::in_place, context, 1 - worker.rank) {
    worker.store.set(std::to_string(worker.rank), nlohmann::json(connection->getAddress()).dump());
    const std::string text =
        worker.store.get(std::to_string(1 - worker.rank), Clock::now() + 1h, {});
    nlohmann::json::parse(text).get_to(peerAddress);
  }

  bool connect(Duration timeout) {
    return connection->connect(peerAddress, Clock::now() + timeout, {});
  }

  GlooContext context;
  std::optional<GlooConnection> connection;
  std::vector<char> peerAddress;
};

TEST(GlooAddress, OfADisconnectedSocketDoesNotThrow) {
  const FileDescriptor unconnected(checkSyscall(socket(AF_INET, SOCK_STREAM, 0), "socket"));
  EXPECT_NO_THROW(gloo::transport::tcp::Address::fromPeerName(unconnected.get()));
}

using GlooWorkaround = GroupTest;

TEST_P(GlooWorkaround, TheSendBufferHoldsSeveralChunks) {
  runOnEachWorker([](const TestWorker& worker) {
    GlooEndpoint endpoint(worker);
    ASSERT_TRUE(endpoint.connect(1h));
    GlooConnection& connection = *endpoint.connection;
    const size_t chunkBytes = GlooConnection::getMaxChunkBytes();
    std::vector<std::byte> buffer(chunkBytes);
    for (const size_t bytes : {chunkBytes, size_t{1}, chunkBytes}) {
      EXPECT_TRUE(connection.send(Bytes(buffer).first(bytes), bytes));
      EXPECT_EQ(connection.receive(Bytes(buffer).first(bytes), bytes),
                GlooConnection::ReceiveStatus::Received);
      EXPECT_GE(getSendBufferBytes(connection.socket()), 4 * chunkBytes);
    }
    worker.waitForAll("done");
  });
}

TEST_P(GlooWorkaround, ASendOnAClosedSocketFailsWithoutASignal) {
  runOnEachWorker([](const TestWorker& worker) {
    GlooEndpoint endpoint(worker);
    ASSERT_TRUE(endpoint.connect(1h));
    worker.waitForAll("connected");
    shutdown(endpoint.connection->socket().get(), SHUT_RDWR);
    std::array<std::byte, 1> message{};
    EXPECT_FALSE(endpoint.connection->send(message, message.size()));
  });
}

// Only the listening side can time out, and Gloo chooses which rank listens, so each rank connects
// late in turn.
TEST_P(GlooWorkaround, ALateConnectionDoesNotReviveACancelledPair) {
  for (const int lateRank : {0, 1}) {
    runOnEachWorker([lateRank](const TestWorker& worker) {
      GlooEndpoint endpoint(worker);
      if (worker.rank == lateRank) {
        worker.waitForEvent("cancelled", 1 - lateRank);
        std::array<std::byte, 1> message{};
        if (endpoint.connect(1s)) endpoint.connection->send(message, message.size());
      } else {
        endpoint.connect(50ms);
        endpoint.connection.reset();
        worker.signalEvent("cancelled");
      }
      worker.waitForAll("connected late");
      Communicator comm = worker.connect();
      int32_t rankCount = 1;
      comm.allReduce(std::span(&rankCount, 1));
      EXPECT_EQ(rankCount, 2);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, GlooWorkaround, GroupTest::combineConfigs({2}, {TestSetup::Gloo}),
                         GroupTest::getConfigName);

}  // namespace
}  // namespace lockstep
