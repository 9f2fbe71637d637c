// Times Lockstep's C++ library. Each rank runs this program as the job's spec.command, and rank 0
// prints lines of "name,size,value".

#include <lockstep/gradient_queue.h>
#include <lockstep/perceptron.h>
#include <unistd.h>

#include <fstream>
#include <print>

#include "timing.h"

namespace {

using lockstep::ProcessGroup;

struct FlatModel {
  std::vector<lockstep::ParameterView> parameters() { return {{values, gradient}}; }

  std::vector<float> values;
  std::vector<float> gradient = values;
};

double getResidentKib() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize() / 1024;
}

void timeDdpWrapper(ProcessGroup& group, const Timer& timer) {
  constexpr size_t kSamples = 32;
  lockstep::Perceptron model({784, 256, 128, 10}, kSamples);
  lockstep::DistributedDataParallel wrapped(group, model);
  const std::vector<float> inputs(kSamples * 784, 0.5F);
  timer.print("forward alone", kSamples, [&] { model.forward(inputs); });
  timer.print("forward through the wrapper", kSamples, [&] { wrapped.forward(inputs); });

  const double before = getResidentKib();
  for (int i = 0; i < kWrapperCount; ++i) lockstep::DistributedDataParallel{group, model};
  if (group.isFirst()) std::println("KiB retained,{},{}", kWrapperCount, getResidentKib() - before);
}

}  // namespace

int main() {
  ProcessGroup group = ProcessGroup::fromEnvironment();
  const Timer timer{group.isFirst(), [&] { group.barrier(); },
                    [&](double& value) { group.broadcast(std::span(&value, 1)); }};
  const int port = std::stoi(std::getenv("SPARE_PORT"));
  timer.print("group start and end", 2, [&] {
    ProcessGroup({.rank = group.rank(), .size = group.size(), .port = port}).barrier();
  });

  for (const size_t floats : kSizes) {
    std::vector<float> buffer(floats);
    timer.print("broadcast", floats, [&] { group.broadcast(buffer); }, buffer);
    timer.print("all-gather", floats, [&] { group.allGather(buffer); }, buffer);
    timer.print("reduce-scatter", floats, [&] { group.reduceScatter(buffer); }, buffer);

    FlatModel flat{buffer};
    lockstep::DistributedDataParallel wrapped(group, flat);
    timer.print("gradient sync", floats, [&] { wrapped.averageGradients(0.5F); }, flat.gradient);
  }

  lockstep::GradientQueue queue(group);
  std::vector gradients(kSubmissionCount, std::vector<float>(kSubmittedFloats));
  timer.print("submit and await", kSubmissionCount, [&] {
    for (std::vector<float>& gradient : gradients) queue.submit(gradient);
    queue.waitForAll();
  });
  timeDdpWrapper(group, timer);
}
