#pragma once

#include <string>

namespace lockstep {

// Returns openapi.yaml as JSON, with the manifest's schema inserted.
std::string renderOpenApiDocument();

}  // namespace lockstep
