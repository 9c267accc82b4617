#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
namespace lockstep::avx512 {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats load(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline Floats load(const int8_t* source) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return __builtin_convertvector((Integers)_mm512_maskz_cvtepi8_epi32(0xffff, bytes), Floats);
}

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  sums += (Integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sums));  // or else the compiler regroups the additions, and runs out of registers
  return sums;
}

#include "operations_table.h"

}  // namespace lockstep::avx512
LOCKSTEP_END_TARGET
#endif
