#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c")
namespace lockstep::avx2 {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
struct TwoLines { Bytes first, second; };

inline Bytes pick(Bytes lists, Bytes picks) { return (Bytes)_mm256_shuffle_epi8((__m256i)lists, (__m256i)picks); }

inline TwoLines join_bytes(Bytes low, Bytes high) {
  return {(Bytes)_mm256_unpacklo_epi8((__m256i)low, (__m256i)high), (Bytes)_mm256_unpackhi_epi8((__m256i)low, (__m256i)high)};
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to itself in an unrolled loop, GCC moves sums from register to register.
inline Floats add_product(Floats a, Floats b, Floats sums) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}

inline Floats load(const Float16* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

inline Floats load(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  sums += (Integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+v"(sums));  // or else the compiler regroups the additions, and runs out of registers
  return sums;
}

inline Floats load_quarters(const float* source, int apart) { return _mm256_loadu2_m128(source + apart, source); }
inline Integers pair_products(Bytes codes, Bytes inputs) { return (Integers)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs); }

#include "byte_sums_16.h"

#include "operations_table.h"

}  // namespace lockstep::avx2
LOCKSTEP_END_TARGET
#endif
