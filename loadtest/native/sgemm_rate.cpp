// Prints the FLOP/s of a large oneDNN SGEMM on all cores, an upper bound for a training step.

#include <algorithm>
#include <chrono>
#include <print>
#include <vector>

#include <dnnl.h>

int main() {
  using Clock = std::chrono::steady_clock;
  constexpr dnnl_dim_t kSize = 2048;
  constexpr int kRepetitions = 9;
  const std::vector<float> left(kSize * kSize, 0.5F);
  const std::vector<float> right(kSize * kSize, 0.25F);
  std::vector<float> result(kSize * kSize);
  std::vector<double> seconds;
  for (int i = 0; i < kRepetitions; ++i) {
    const auto start = Clock::now();
    if (dnnl_sgemm('N', 'N', kSize, kSize, kSize, 1, left.data(), kSize, right.data(), kSize, 0,
                   result.data(), kSize) != dnnl_success) {
      return 1;
    }
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  std::println("{:.0f}", 2.0 * kSize * kSize * kSize / seconds[kRepetitions / 2]);
}
