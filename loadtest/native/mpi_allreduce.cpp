// Times MPI's all-reduce, and prints JSON in the format of `lockstep bench allreduce --json`. Each
// argument is a buffer size, in floats.

#include <string>

#include <mpi.h>

#include "timing.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const Timer timer{rank == 0, [] { MPI_Barrier(MPI_COMM_WORLD); },
                    [](double& value) { MPI_Bcast(&value, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD); }};
  for (int i = 1; i < argc; ++i) {
    std::vector<float> buffer(std::stoul(argv[i]));
    const auto call = [&] {
      MPI_Allreduce(MPI_IN_PLACE, buffer.data(), static_cast<int>(buffer.size()), MPI_FLOAT,
                    MPI_SUM, MPI_COMM_WORLD);
    };
    const double microseconds = timer.measureMicroseconds(call, buffer);
    if (rank != 0) continue;
    std::print(R"({}{{"floats": {}, "microseconds": {}}}{})", i == 1 ? "[" : "", buffer.size(),
               microseconds, i + 1 == argc ? "]\n" : ", ");
  }
  MPI_Finalize();
}
