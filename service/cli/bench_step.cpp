#include "cli/bench_step.h"

#include "base/error.h"
#include "base/json_fields.h"
#include "device/gpus.h"
#include "spec/manifest.h"
#include "train/step_profile.h"

namespace lockstep {
namespace {

void addToTotal(ProfileRow& total, const ProfileRow& row) {
  total.callCount += row.callCount;
  total.cost.byteCount += row.cost.byteCount;
  total.cost.flopCount += row.cost.flopCount;
  total.minSeconds += row.minSeconds;
  total.measuredSeconds += row.measuredSeconds;
}

void printProfileTable(std::span<const ProfileRow> rows, bool isMeasured) {
  const auto printRow = [&](const ProfileRow& row) {
    fmt::print("{:<24} {:<30} {:>6} {:>11.2f} {:>10.1f} {:>10.1f}", row.cost.name, row.cost.shape,
               row.callCount, static_cast<double>(row.cost.flopCount) / 1e9,
               static_cast<double>(row.cost.byteCount) / 1e6, 1e6 * row.minSeconds);
    fmt::print("{}\n", isMeasured ? fmt::format(" {:>12.1f}", 1e6 * row.measuredSeconds) : "");
  };
  fmt::print("{:<24} {:<30} {:>6} {:>11} {:>10} {:>10}{}\n", "call", "shape", "count", "GFLOP",
             "MB", "bound, us", isMeasured ? " measured, us" : "");
  std::array<ProfileRow, 3> totals{{{{"Lockstep's kernels"}}, {{"Library calls"}}, {{"Step"}}}};
  for (const ProfileRow& row : rows) {
    printRow(row);
    addToTotal(totals.at(row.cost.isLibraryCall ? 1 : 0), row);
    addToTotal(totals.back(), row);
  }
  fmt::print("\n");
  for (const ProfileRow& total : totals) printRow(total);
  fmt::print(
      "\nThe bound is the time at an H100's peak rates, without launch latency or collectives.\n");
}

}  // namespace

int benchStep(const BenchStepArguments& arguments) {
  const Manifest manifest = Manifest::load(arguments.manifest.file, arguments.manifest.settings);
  std::unique_ptr<Accelerator> gpu;
  if (arguments.measure) {
    withContext("--measure", [] { checkGpuCount(1); });
    gpu = openGpu(0);
  }
  const std::vector<ProfileRow> rows = profileStep(manifest.spec(), gpu.get());
  if (!arguments.json) {
    const JobSpec& spec = manifest.spec();
    fmt::print("{}: one of {} workers, precision {}, global batch {}{}\n\n", manifest.name(),
               spec.workers(), spec.training.precision, spec.training.globalBatchSize,
               spec.isSharded() ? ", profiled without sharding" : "");
    printProfileTable(rows, arguments.measure);
    return 0;
  }
  Json list = Json::array();
  for (const ProfileRow& row : rows) {
    list.push_back({{"name", row.cost.name},
                    {"shape", row.cost.shape},
                    {"isLibraryCall", row.cost.isLibraryCall},
                    {"count", row.callCount},
                    {"flops", row.cost.flopCount},
                    {"bytes", row.cost.byteCount},
                    {"boundSeconds", row.minSeconds}});
    if (arguments.measure) list.back()["measuredSeconds"] = row.measuredSeconds;
  }
  fmt::print("{}\n", toJsonString(list));
  return 0;
}

}  // namespace lockstep
