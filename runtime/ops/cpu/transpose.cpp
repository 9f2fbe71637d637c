#include "ops/cpu/transpose.h"

#include <Eigen/Core>

namespace lockstep {

void transposeRows(TensorView source, IndexRange rows, TensorView destination) {
  using Packet = Eigen::internal::packet_traits<float>::type;
  constexpr size_t kTileSize = sizeof(Packet) / sizeof(float);
  for (size_t row = rows.begin; row < rows.end; row += kTileSize) {
    for (size_t column = 0; column < source.columns; column += kTileSize) {
      const float* input = source.getRow<float>(row) + column;
      float* output = destination.getRow<float>(column) + row;
      const size_t height = std::min(kTileSize, rows.end - row);
      const size_t width = std::min(kTileSize, source.columns - column);
      if (height == kTileSize && width == kTileSize) {
        Eigen::internal::PacketBlock<Packet, kTileSize> tile;
        for (size_t i = 0; i < kTileSize; ++i) {
          tile.packet[i] = Eigen::internal::ploadu<Packet>(input + i * source.stride);
        }
        Eigen::internal::ptranspose(tile);
        for (size_t i = 0; i < kTileSize; ++i) {
          Eigen::internal::pstoreu(output + i * destination.stride, tile.packet[i]);
        }
      } else {
        for (size_t i = 0; i < height; ++i) {
          for (size_t j = 0; j < width; ++j) {
            output[j * destination.stride + i] = input[i * source.stride + j];
          }
        }
      }
    }
  }
}

}  // namespace lockstep
