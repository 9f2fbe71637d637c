#pragma once

#include <span>
#include <string>

#include "telemetry/telemetry.h"

namespace lockstep {

// Renders the Prometheus text format. A worker is omitted until it has a rank.
std::string renderMetrics(const std::string& job, std::span<const Telemetry> workers);

}  // namespace lockstep
