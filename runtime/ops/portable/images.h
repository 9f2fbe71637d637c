#pragma once

#include <cmath>

#include "ops/arguments.h"
#include "ops/portable/shapes.h"

namespace lockstep::kernels {

// Each row of `input` is a matrix of `height` rows, and is transposed into a row of `output`. This
// converts between NCHW and NHWC. The output has the type of the input, or F32.
struct Transpose : InputShape {
  static constexpr const char* kName = "transpose";

  size_t height;
  TensorView output;
  WriteMode mode = WriteMode::Overwrite;

  constexpr size_t rows() const { return input.size() / height; }
  constexpr size_t columns() const { return height; }
  constexpr bool isAligned() const { return height % kMaxLaneCount == 0; }
  size_t byteCount() const { return input.byteCount() + output.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const size_t width = input.columns / height;
    const T* source = input.getRow<T>(row / width) + row % width;
    const auto read = [&](uint32_t i, float old) {
      return static_cast<float>(source[i * width]) + old;
    };
    visitFloatType(output.dtype, [&]<typename Output>(Output) {
      Output* destination = output.getRow<Output>(0) + row * height;
      const OptionalInput<Output> old{mode == WriteMode::Accumulate ? destination : nullptr};
      group.forEach(0, height,
                    [&](auto lanes) { lanes.transform(destination, read, ElementIndex{}, old); });
    });
  }
};

// Pooling over square windows that do not overlap. A row is an output pixel, and a column a
// channel.
struct Pooling {
  ImageShape imageShape;  // The shape of `image`.
  size_t kernelSize;
  TensorView image;   // The input of the forward pass, or its gradient.
  TensorView pooled;  // The output of the forward pass, or its gradient.
  // For max pooling, the index of each maximum within its window, or -1 if the window gets no
  // gradient. Null for average pooling.
  float* argmax;

  constexpr size_t rows() const { return pooled.rows; }
  constexpr size_t columns() const { return pooled.columns; }
  constexpr DType dtype() const { return pooled.dtype; }
  constexpr bool isAligned() const { return columns() % kMaxLaneCount == 0; }
  size_t byteCount() const {
    return image.byteCount() + pooled.byteCount() + pooled.withFloats(argmax).byteCount();
  }

  // Returns the top left pixel of the window of output pixel `row`.
  template <typename T>
  constexpr T* getWindow(size_t row) const {
    const size_t width = imageShape.width / kernelSize;
    const size_t height = imageShape.height / kernelSize;
    const size_t line = row / width;
    const size_t top = line / height * imageShape.height + line % height * kernelSize;
    return image.getRow<T>(top * imageShape.width + row % width * kernelSize);
  }

  // Calls visit(index, pixel) for each pixel of `window`.
  template <typename T, typename Visit>
  LOCKSTEP_DEVICE void forEachPixel(T* window, const Visit& visit) const {
    float index = 0;
    for (size_t y = 0; y < kernelSize; ++y) {
      for (size_t x = 0; x < kernelSize; ++x) {
        visit(index++, window + (y * imageShape.width + x) * image.stride);
      }
    }
  }

  constexpr float getAverageScale() const {
    return 1 / static_cast<float>(kernelSize * kernelSize);
  }
};

struct PoolForward : Pooling {
  static constexpr const char* kName = "poolForward";

  // If true, the input is a ReLU's output. A window of zeros then gets argmax -1, so PoolBackward
  // gives it no gradient, as the ReLU's backward pass would.
  bool fusesReluBackward;

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const T* window = getWindow<T>(row);
    if (argmax == nullptr) {
      const auto add = [scale = getAverageScale()](float sum, float x) { return sum + x * scale; };
      return group.forEachVector(columns(), [&](auto lanes) {
        auto sum = lanes.broadcast(0.0F);
        forEachPixel(window, [&](float, const T* pixel) { sum = lanes.map(add, sum, pixel); });
        lanes.store(pooled.getRow<T>(row), sum);
      });
    }
    group.forEachVector(columns(), [&](auto lanes) {
      auto best = lanes.broadcast(fusesReluBackward ? 0.0F : -INFINITY);
      auto bestIndex = lanes.broadcast(-1.0F);
      forEachPixel(window, [&](float index, const T* pixel) {
        const auto values = lanes.load(pixel);
        // Unlike conditional assignments to `best`, these selections stay in registers.
        const auto select = [](float value, float old, float ifBetter, float otherwise) {
          // NOLINTNEXTLINE: NaN replaces any number, and nothing replaces NaN.
          return !(value <= old) & (old == old) ? ifBetter : otherwise;
        };
        bestIndex = lanes.map(select, values, best, lanes.broadcast(index), bestIndex);
        best = lanes.map(select, values, best, values, best);
      });
      lanes.store(pooled.getRow<T>(row), best);
      lanes.store(argmax + row * columns(), bestIndex);
    });
  }
};

// Pixels of `image` that lie outside every window are not written.
struct PoolBackward : Pooling {
  static constexpr const char* kName = "poolBackward";

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const T* gradOutput = pooled.getRow<T>(row);
    forEachPixel(getWindow<T>(row), [&](float index, T* pixel) {
      const auto average = [scale = getAverageScale()](float dy) { return dy * scale; };
      const auto select = [index](float dy, float best) { return best == index ? dy : 0; };
      if (argmax == nullptr) {
        return group.forEach(0, columns(),
                             [&](auto lanes) { lanes.transform(pixel, average, gradOutput); });
      }
      group.forEach(0, columns(), [&](auto lanes) {
        lanes.transform(pixel, select, gradOutput, argmax + row * columns());
      });
    });
  }
};

}  // namespace lockstep::kernels
