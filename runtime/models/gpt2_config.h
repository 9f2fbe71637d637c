#pragma once

#include "models/gpt2.h"

namespace lockstep {

// Copies the special token IDs from the Hugging Face config.json `file` to `model`. Throws an
// InputError that names each setting of `file` that `model` does not match, where the mismatch
// would change the outputs but not the shapes of the weights.
void applyGpt2Config(const Path& file, Gpt2& model);

}  // namespace lockstep
