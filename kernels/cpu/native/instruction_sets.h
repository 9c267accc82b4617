// Which of the compiled instruction sets this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "operations.h"

namespace lockstep {

using InstructionSet = std::pair<std::string, const Operations*>;

// Fastest first.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16") && avx512_bf16::sums_in_order()) sets.emplace_back("avx512_bf16", &avx512_bf16::operations);
      sets.emplace_back("avx512_vnni", &avx512_vnni::operations);
    }
    sets.emplace_back("avx512", &avx512::operations);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2", &avx2::operations);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("neon", &neon::operations);
#endif
  sets.emplace_back("portable", &portable::operations);
  return sets;
}

}  // namespace lockstep
