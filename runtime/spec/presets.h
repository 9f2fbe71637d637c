#pragma once

#include "spec/yaml.h"

namespace lockstep {

// Sets the fields of spec.sync that `document` omits to the values of its preset. Returns true if
// it has set compression.method.
bool applyPreset(Json& document);

}  // namespace lockstep
