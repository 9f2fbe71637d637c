#include "collective/mpi.h"

#include "base/error.h"
#include "base/module.h"

namespace lockstep {

constexpr std::string_view kMpiModule = "mpi.so";

void checkHasMpi() {
  if (hasModule(kMpiModule)) return;
  throw InputError("spec.sync.backend: this Lockstep was built without Open MPI");
}

std::unique_ptr<Mpi> openMpi() {
  checkHasMpi();
  return std::unique_ptr<Mpi>(
      loadModuleFunction<decltype(lockstepOpenMpi)>(kMpiModule, "lockstepOpenMpi")());
}

}  // namespace lockstep
