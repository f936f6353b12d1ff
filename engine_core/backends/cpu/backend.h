#pragma once

#include <memory>
#include <string>
#include <vector>

#include "model/backend.h"
#include "runtime/thread_pool.h"

namespace bellpull::cpu {

// The instruction sets that this processor can run, fastest first.
std::vector<std::string> instruction_sets();
struct Kernels;
const Kernels& kernels_for(const std::string& instruction_set);

// The calling thread becomes the first of the back end's threads.
std::unique_ptr<Backend> make_backend(const std::string& instruction_set, int threads,
                                      ThreadShare share);

}  // namespace bellpull::cpu
