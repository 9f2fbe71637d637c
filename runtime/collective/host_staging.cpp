#include "collective/host_staging.h"

#include "base/spin.h"

namespace lockstep {

void HostStaging::run(TypedSpan input, TypedSpan output, Stream stream,
                      const HostOperation& operation) {
  if (stream == Stream::Compute) {
    if (gpu_ == nullptr) return operation(input, output);
    stage(blockingBuffer_, input, output, operation)();
    return enqueueOutputCopy(blockingBuffer_);
  }
  std::function<void()> task = [=] { operation(input, output); };
  if (gpu_ != nullptr) {
    if (backgroundBuffers_.size() == pending_.size()) backgroundBuffers_.emplace_back();
    task = stage(backgroundBuffers_[pending_.size()], input, output, operation);
  }
  pending_.push_back(comm_.runAsync([task = std::move(task)](Communicator& /*comm*/) { task(); }));
}

void HostStaging::wait() {
  if (pending_.empty()) return;
  pending_.back().wait();
  std::vector<std::future<void>> finished = std::exchange(pending_, {});
  for (size_t i = 0; i < finished.size(); ++i) {
    finished[i].get();
    if (gpu_ != nullptr) enqueueOutputCopy(backgroundBuffers_[i]);
  }
}

std::function<void()> HostStaging::stage(Buffer& buffer, TypedSpan input, TypedSpan output,
                                         const HostOperation& operation) {
  const size_t outputOffset =
      input.data == output.data ? 0 : roundUp(input.bytes().size(), kCacheLineBytes);
  const size_t bytes = outputOffset + output.bytes().size();
  if (!buffer.memory || buffer.memory->span().size() < bytes) buffer.memory.emplace(*gpu_, bytes);
  if (buffer.inputCopied == nullptr) buffer.inputCopied = gpu_->makeEvent();
  buffer.hostInput = {buffer.memory->data(), input.count, input.type};
  buffer.hostOutput = {buffer.memory->data() + outputOffset, output.count, output.type};
  buffer.deviceOutput = output;

  // Stream::Comm waits for Stream::Compute, which produces `input`. Stream::Compute also copies
  // this buffer's previous output to the device, so `inputCopied` completes only after that copy,
  // and `operation` cannot overwrite the output during it.
  gpu_->streamWait(Stream::Compute, Stream::Comm);
  if (input.count > 0) gpu_->enqueueCopyToHost(Stream::Comm, input.data, buffer.hostInput.bytes());
  buffer.inputCopied->record(Stream::Comm);
  return [&buffer, operation] {
    sleepPollUntil([&] { return buffer.inputCopied->query(); });
    operation(buffer.hostInput, buffer.hostOutput);
  };
}

void HostStaging::enqueueOutputCopy(const Buffer& buffer) {
  if (buffer.deviceOutput.count == 0) return;
  gpu_->enqueueCopyToDevice(Stream::Compute, buffer.hostOutput.bytes(), buffer.deviceOutput.data);
}

}  // namespace lockstep
