#pragma once

#include "collective/backend.h"

namespace lockstep {

// Connects the Gloo backend, which uses TCP.
std::unique_ptr<Backend> connectGloo(const RendezvousContext& context);

}  // namespace lockstep
