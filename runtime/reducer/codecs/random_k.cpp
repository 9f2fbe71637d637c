// The random-k codec sends one value from each block of 1 / ratio elements. All ranks select the
// same index, so no indices are sent. The index starts at random and advances by one each round, so
// that every value is sent in turn.

#include <algorithm>
#include <cmath>

#include "base/counter_rng.h"
#include "reducer/codec.h"

namespace lockstep {
namespace {

class RandomKCodec final : public Codec {
 public:
  RandomKCodec(Communicator& comm, double ratio) : comm_(comm), ratio_(ratio) {}

  void allReduce(std::span<const CodecTensor> tensors, uint64_t round) override {
    selected_.clear();
    message_.clear();
    for (const CodecTensor& tensor : tensors) {
      const size_t count = tensor.values.size();
      const auto blockCount = static_cast<size_t>(std::ceil(ratio_ * static_cast<double>(count)));
      // The first blocks are one element longer.
      const size_t longerBlockCount = count % blockCount;
      const uint64_t key = hashCombine(0, count);
      for (size_t block = 0, first = 0; block < blockCount; ++block) {
        const auto length =
            static_cast<uint32_t>(count / blockCount + (block < longerBlockCount ? 1 : 0));
        const uint32_t randomBits = getRandomBits(key, static_cast<uint32_t>(block));
        const size_t index = first + (randomBits + static_cast<uint32_t>(round)) % length;
        selected_.push_back(&tensor.values[index]);
        message_.push_back(std::exchange(tensor.residual[index], 0));
        first += length;
      }
      std::ranges::fill(tensor.values, 0);
    }
    comm_.allReduce(std::span(message_));
    for (size_t i = 0; i < message_.size(); ++i) *selected_[i] = message_[i];
  }

 private:
  Communicator& comm_;
  double ratio_;
  std::vector<float*> selected_;
  std::vector<float> message_;
};

}  // namespace

std::unique_ptr<Codec> makeRandomKCodec(Communicator& comm, double ratio) {
  return std::make_unique<RandomKCodec>(comm, ratio);
}

}  // namespace lockstep
