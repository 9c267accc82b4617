// Included before an instruction set is switched on, so that no inline function which the
// instruction sets share is compiled for a processor that may be absent.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "operations.h"

#define LOCKSTEP_PRAGMA(text) _Pragma(#text)
#define LOCKSTEP_UNROLL LOCKSTEP_PRAGMA(GCC unroll 24)
#define LOCKSTEP_INLINE inline __attribute__((always_inline))

#if defined(__x86_64__)
#define LOCKSTEP_IN_VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#define LOCKSTEP_IN_VECTOR_REGISTER "+w"
#else
#define LOCKSTEP_IN_VECTOR_REGISTER "+m"
#endif

#if defined(__clang__)
#define LOCKSTEP_BEGIN_TARGET(features) \
  LOCKSTEP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LOCKSTEP_END_TARGET LOCKSTEP_PRAGMA(clang attribute pop)
#else
#define LOCKSTEP_BEGIN_TARGET(features) LOCKSTEP_PRAGMA(GCC target(features))
#define LOCKSTEP_END_TARGET
#endif
