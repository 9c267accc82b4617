#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c")
namespace lockstep::avx2 {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load(const Float16* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

#include "operations_table.h"

}  // namespace lockstep::avx2
LOCKSTEP_END_TARGET
#endif
