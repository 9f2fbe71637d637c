#pragma once

#include "collective/backend.h"

namespace lockstep {

// Connects the shared-memory backend, for ranks on one host.
std::unique_ptr<Backend> connectShm(const RendezvousContext& context);

}  // namespace lockstep
