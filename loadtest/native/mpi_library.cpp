// Times the MPI equivalents of the operations in library.cpp, and prints the same format.

#include <mpi.h>

#include "timing.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const Timer timer{rank == 0, [] { MPI_Barrier(MPI_COMM_WORLD); },
                    [](double& value) { MPI_Bcast(&value, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD); }};

  for (const size_t floats : kSizes) {
    std::vector<float> buffer(floats);
    float* data = buffer.data();
    const auto count = static_cast<int>(floats);
    const auto time = [&](const char* name, const auto& call) {
      timer.print(name, floats, call, buffer);
    };
    time("broadcast", [&] { MPI_Bcast(data, count, MPI_FLOAT, 0, MPI_COMM_WORLD); });
    time("all-gather", [&] {
      MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, data, count / size, MPI_FLOAT, MPI_COMM_WORLD);
    });
    time("reduce-scatter", [&] {
      MPI_Reduce_scatter_block(MPI_IN_PLACE, data, count / size, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
    time("gradient sync", [&] {
      for (float& value : buffer) value *= 0.5F;
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
  }

  std::vector gradients(kSubmissionCount, std::vector<float>(kSubmittedFloats));
  timer.print("submit and await", kSubmissionCount, [&] {
    std::array<MPI_Request, kSubmissionCount> requests{};
    for (size_t i = 0; i < kSubmissionCount; ++i) {
      MPI_Iallreduce(MPI_IN_PLACE, gradients[i].data(), kSubmittedFloats, MPI_FLOAT, MPI_SUM,
                     MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(kSubmissionCount, requests.data(), MPI_STATUSES_IGNORE);
  });
  MPI_Finalize();
}
