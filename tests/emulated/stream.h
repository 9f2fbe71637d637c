#pragma once

#include <functional>

namespace lockstep::emulated {

// Runs `work` now or, during graph capture, at each launch of the graph.
void enqueue(const std::function<void()>& work);

}  // namespace lockstep::emulated
