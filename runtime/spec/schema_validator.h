#pragma once

#include "spec/yaml.h"

namespace lockstep {

// Returns true if `value` has the type, range, length and pattern that `schema` requires.
// Constraints on its properties and items are not checked.
bool validateShallow(const Json& value, const Json& schema);

}  // namespace lockstep
