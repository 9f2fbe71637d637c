#pragma once

#include "collective/backend.h"

namespace lockstep {

// Wraps MPI_COMM_WORLD. Construction and destruction are collective over all processes of one
// mpirun.
class Mpi {
 public:
  virtual ~Mpi() = default;

  virtual int rank() const = 0;
  // Returns rank 0's `text` on every rank.
  virtual std::string broadcast(std::string text) = 0;
  // MPI can neither abort an operation nor survive the loss of a process. So a process exits if
  // it is still in an operation after an abort or the stall timeout, and mpirun then terminates the
  // other processes.
  virtual std::unique_ptr<Backend> connect(const RendezvousContext& context) = 0;
};

// Throws an InputError if this build has no MPI.
void checkHasMpi();
std::unique_ptr<Mpi> openMpi();

}  // namespace lockstep

// The entry point of the module lib/lockstep/mpi.so. The caller owns the result.
extern "C" [[gnu::visibility("default")]] lockstep::Mpi* lockstepOpenMpi();
