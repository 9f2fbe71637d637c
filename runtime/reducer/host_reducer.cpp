#include "reducer/host_reducer.h"

#include <algorithm>

namespace lockstep {
namespace {

// Reduces in shared memory within each host, and then between the first ranks of all hosts.
class HierarchicalReducer final : public HostReducer {
 public:
  HierarchicalReducer(Communicator& comm, ReduceAlgorithmOptions options)
      : hostComm_(comm.split(options.hostIndices[comm.rank()], BackendKind::Shm)),
        leaderComm_(comm.split(hostComm_->rank() == 0 ? -1 : comm.rank())) {
    options.hostIndices.clear();
    leaderReducer_ = makeHostReducer(*leaderComm_, options);
  }

  void allReduce(TypedSpan values, size_t offset) override {
    hostComm_->allReduce(values);
    leaderReducer_ ? leaderReducer_->allReduce(values, offset) : leaderComm_->allReduce(values);
    hostComm_->broadcast(values, 0);
  }

  void commit() override {
    if (leaderReducer_) leaderReducer_->commit();
  }

 private:
  std::unique_ptr<Communicator> hostComm_;
  // Its size is 1 unless this rank is the first of its host.
  std::unique_ptr<Communicator> leaderComm_;
  std::unique_ptr<HostReducer> leaderReducer_;
};

std::unique_ptr<Codec> makeCodec(Communicator& comm, const CompressionSpec& spec) {
  // clang-format off
  switch (spec.method) {
    case CodecKind::Bf16: return makeBf16Codec(comm);
    case CodecKind::Int8: return makeInt8Codec(comm);
    case CodecKind::TopK: return makeTopKCodec(comm, spec.ratio);
    case CodecKind::RandomK: return makeRandomKCodec(comm, spec.ratio);
    case CodecKind::PowerSgd: return makePowerSgdCodec(comm, spec.rank);
    case CodecKind::None: break;
  }
  // clang-format on
  return nullptr;
}

// Passes the large tensors to a codec, all-reduces the rest uncompressed, and keeps the residuals.
class CompressingReducer final : public HostReducer {
 public:
  CompressingReducer(Communicator& comm, const ReduceAlgorithmOptions& options)
      : comm_(comm),
        codec_(makeCodec(comm, options.compression)),
        tensors_(options.listLargeTensors()),
        round_(options.firstRound),
        telemetry_(options.telemetry) {
    std::erase_if(tensors_,
                  [&](const GradientTensor& tensor) { return !codec_->canCompress(tensor); });
    if (!getTraits(options.compression.method).usesErrorFeedback || tensors_.empty()) return;
    residuals_ = options.residuals;
    residuals_->current.resize(tensors_.back().range.end);
    residuals_->staged.resize(tensors_.back().range.end);
    size_t warmStartSize = 0;
    for (const GradientTensor& tensor : tensors_) warmStartSize += codec_->getWarmStartSize(tensor);
    residuals_->warmStart.resize(warmStartSize);
  }

  void allReduce(TypedSpan values, size_t offset) override {
    const uint64_t bytesBefore = comm_.bytesSent();
    reduceUncompressed(asFloats(values), offset);
    if (!codecTensors_.empty()) codec_->allReduce(codecTensors_, round_);
    recordTelemetry(getAllReduceBytes(values.bytes().size(), comm_.size()), bytesBefore);
  }

  void reduceScatter(TypedSpan values, size_t offset) override {
    const uint64_t bytesBefore = comm_.bytesSent();
    reduceUncompressed(asFloats(values), offset);
    if (!codecTensors_.empty()) codec_->reduceScatter(codecTensors_, asFloats(values));
    recordTelemetry(getAllReduceBytes(values.bytes().size(), comm_.size()) / 2, bytesBefore);
  }

  void commit() override {
    ++round_;
    if (residuals_ != nullptr) std::swap(residuals_->current, residuals_->staged);
  }

 private:
  static std::span<float> asFloats(TypedSpan values) {
    return {reinterpret_cast<float*>(values.data), values.count};
  }

  void recordTelemetry(size_t uncompressedBytes, uint64_t bytesBefore) const {
    if (telemetry_ == nullptr) return;
    telemetry_->bytesBeforeCodec.add(uncompressedBytes);
    telemetry_->bytesAfterCodec.add(comm_.bytesSent() - bytesBefore);
  }

  // Lists the codec's tensors in codecTensors_, and all-reduces the other values uncompressed.
  void reduceUncompressed(std::span<float> values, size_t offset) {
    codecTensors_.clear();
    uncompressedSpans_.clear();
    size_t cursor = 0;
    IndexRange warmStart;
    for (const GradientTensor& tensor : tensors_) {
      warmStart = {warmStart.end, warmStart.end + codec_->getWarmStartSize(tensor)};
      if (tensor.range.begin < offset || tensor.range.begin >= offset + values.size()) continue;
      const size_t begin = tensor.range.begin - offset;
      uncompressedSpans_.push_back(values.subspan(cursor, begin - cursor));
      codecTensors_.push_back({tensor, values.subspan(begin, tensor.range.size())});
      if (residuals_ != nullptr) {
        addResidual(codecTensors_.back());
        codecTensors_.back().warmStart =
            std::span(residuals_->warmStart).subspan(warmStart.begin, warmStart.size());
      }
      cursor = begin + tensor.range.size();
    }
    uncompressedSpans_.push_back(values.subspan(cursor));

    packedUncompressed_.clear();
    for (const std::span<float> span : uncompressedSpans_) packedUncompressed_.append_range(span);
    comm_.allReduce(std::span(packedUncompressed_));
    auto next = packedUncompressed_.begin();
    for (const std::span<float> span : uncompressedSpans_) {
      next = std::ranges::copy_n(next, std::ssize(span), span.begin()).in;
    }
  }

  LOCKSTEP_VECTORIZED void addResidual(CodecTensor& tensor) const {
    const float* residual = &residuals_->current[tensor.range.begin];
    tensor.residual = &residuals_->staged[tensor.range.begin];
    float* values = tensor.values.data();
    float* staged = tensor.residual;
    for (size_t i = 0; i < tensor.values.size(); ++i) staged[i] = values[i] += residual[i];
  }

  Communicator& comm_;
  std::unique_ptr<Codec> codec_;
  std::vector<GradientTensor> tensors_;
  Residuals* residuals_ = nullptr;
  uint64_t round_;
  Telemetry* telemetry_;

  std::vector<CodecTensor> codecTensors_;
  std::vector<std::span<float>> uncompressedSpans_;
  std::vector<float> packedUncompressed_;
};

}  // namespace

std::vector<GradientTensor> ReduceAlgorithmOptions::listLargeTensors() const {
  std::vector<GradientTensor> large = tensors;
  std::erase_if(large, [&](const GradientTensor& tensor) {
    return tensor.range.size() * sizeof(float) < compression.minBytes;
  });
  return large;
}

std::unique_ptr<HostReducer> makeHostReducer(Communicator& comm,
                                             const ReduceAlgorithmOptions& options) {
  if (comm.size() == 1) return nullptr;
  if (!options.hostIndices.empty()) return std::make_unique<HierarchicalReducer>(comm, options);
  if (options.compression.method == CodecKind::None) return nullptr;
  return std::make_unique<CompressingReducer>(comm, options);
}

}  // namespace lockstep
