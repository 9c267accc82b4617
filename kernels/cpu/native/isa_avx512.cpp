#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
namespace lockstep::avx512 {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
typedef float Floats __attribute__((vector_size(4 * kLanes)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

#include "operations_table.h"

}  // namespace lockstep::avx512
LOCKSTEP_END_TARGET
#endif
