#pragma once

#include <array>
#include <cstring>

#include "base/host_device.h"
#include "tensor/tensor_view.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

// Vectorized access to tensors. A kernel defines a scalar functor, and Lanes applies it
// to several consecutive elements with wide loads and stores.
namespace lockstep {

// The values of kCount consecutive elements, in registers.
template <typename T, size_t kCount>
using Pack = std::array<T, kCount>;

// An input of Lanes::map that yields the index of each element, as a uint32_t.
struct ElementIndex {};

// An input of Lanes::map that yields zeros if `data` is null.
template <typename T>
struct OptionalInput {
  const T* data;
};

// A group of SIMD lanes, which accesses elements [first, first + kCount) of any array. With
// kIsAligned, the caller guarantees that `first` is a multiple of kCount and that each array starts
// at a multiple of 16 bytes.
template <size_t kCount, bool kIsAligned = false>
struct Lanes {
  size_t first;

  // Calls `visit` with each SIMD lane index from 0 to kCount - 1.
  template <typename Visit>
  LOCKSTEP_DEVICE static void forEach(const Visit& visit) {
    if constexpr (kCount == 1) {
      visit(size_t{0});
    } else {
#ifdef __CUDA_ARCH__
#pragma unroll
#elif defined(_OPENMP)  // NOLINT: nvcc compiles this as C++20, which lacks #elifdef.
#pragma omp simd
#endif
      for (size_t lane = 0; lane < kCount; ++lane) visit(lane);
    }
  }

  template <typename T>
  LOCKSTEP_DEVICE static Pack<T, kCount> broadcast(T value) {
    Pack<T, kCount> result;
    forEach([&](size_t lane) { result[lane] = value; });
    return result;
  }

  // Loads elements without converting them.
  template <typename T>
  LOCKSTEP_DEVICE Pack<T, kCount> loadRaw(const T* array) const {
    Pack<T, kCount> values;
    if constexpr (kIsAligned) {
      const Words<T> words = *reinterpret_cast<const Words<T>*>(array + first);
      memcpy(values.data(), &words, sizeof words);
    } else {
      forEach([&](size_t lane) { values[lane] = array[first + lane]; });
    }
    return values;
  }

  template <typename T>
  LOCKSTEP_DEVICE void storeRaw(T* array, const Pack<T, kCount>& values) const {
    if constexpr (kIsAligned) {
      Words<T> words;
      memcpy(&words, values.data(), sizeof words);
      *reinterpret_cast<Words<T>*>(array + first) = words;
    } else {
      forEach([&](size_t lane) { array[first + lane] = values[lane]; });
    }
  }

  // Each overload turns one kind of input of `map` into a Pack. Arrays are converted to float.
  template <typename T>
  LOCKSTEP_DEVICE Pack<float, kCount> load(const T* array) const {
    return map([](T value) { return static_cast<float>(value); }, loadRaw(array));
  }
  template <typename T>
  LOCKSTEP_DEVICE Pack<float, kCount> load(OptionalInput<T> input) const {
    return input.data == nullptr ? broadcast(0.0F) : load(input.data);
  }
  LOCKSTEP_DEVICE Pack<uint32_t, kCount> load(ElementIndex /*input*/) const {
    Pack<uint32_t, kCount> indices;
    forEach([&](size_t lane) { indices[lane] = static_cast<uint32_t>(first + lane); });
    return indices;
  }
  template <typename T>
  LOCKSTEP_DEVICE Pack<T, kCount> load(const Pack<T, kCount>& values) const {
    return values;
  }

  // Returns functor(inputs[i]...) for each element i.
  template <typename Functor, typename... Inputs>
  LOCKSTEP_DEVICE auto map(const Functor& functor, const Inputs&... inputs) const {
    return applyElementwise(functor, load(inputs)...);
  }

  // Rounds `values` to T and stores them. Returns the rounded values.
  template <typename T>
  LOCKSTEP_DEVICE Pack<float, kCount> store(T* array, const Pack<float, kCount>& values) const {
    if constexpr (kCount == 1 && std::is_same_v<T, BFloat16>) {
      // GCC does not vectorize a loop that assigns a struct.
      array[first].bits = toBFloat16Bits(values[0]);
      return {fromBFloat16Bits(array[first].bits)};
    } else {
      const Pack<T, kCount> rounded = roundTo<T>(values);
      storeRaw(array, rounded);
      return map([](T value) { return static_cast<float>(value); }, rounded);
    }
  }

  // Sets output[i] to functor(inputs[i]...), and returns the stored values. The output may be one
  // of the inputs.
  template <typename T, typename Functor, typename... Inputs>
  LOCKSTEP_DEVICE Pack<float, kCount> transform(T* output, const Functor& functor,
                                                const Inputs&... inputs) const {
    return store(output, map(functor, inputs...));
  }

  // On a GPU, starts to load the elements into the L2 cache.
  template <typename T>
  LOCKSTEP_DEVICE void prefetch([[maybe_unused]] OptionalInput<T> input) const {
#ifdef __CUDA_ARCH__
    if (input.data != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(input.data + first));
#endif
  }

 private:
  // The unit of an aligned access, which compiles to the widest load or store that fits.
  template <typename T>
  struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Words {
    std::array<uint32_t, sizeof(T) * kCount / sizeof(uint32_t)> values;
  };

  template <typename Functor, typename... Packs>
  LOCKSTEP_DEVICE static auto applyElementwise(const Functor& functor, const Packs&... packs) {
    Pack<decltype(functor(packs[0]...)), kCount> result;
    forEach([&](size_t lane) { result[lane] = functor(packs[lane]...); });
    return result;
  }

  template <typename T>
  LOCKSTEP_DEVICE static Pack<T, kCount> roundTo(const Pack<float, kCount>& values) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, BFloat16> && kCount > 1) {
      Pack<T, kCount> result;
#pragma unroll
      for (size_t lane = 0; lane < kCount; lane += 2) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[lane], values[lane + 1]);
        memcpy(&result[lane], &pair, sizeof pair);
      }
      return result;
    }
#endif
    return applyElementwise([](float value) { return static_cast<T>(value); }, values);
  }
};

}  // namespace lockstep
