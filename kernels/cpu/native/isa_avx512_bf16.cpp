#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,fma,f16c")
namespace lockstep::avx512_bf16 {

#include "avx512.h"
#include "vnni.h"

// Two fused multiply-adds, of the high halves and then of the low.
#define LOCKSTEP_MULTIPLIES_BFLOAT16
inline Floats add_product(Integers a, Integers b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The instruction itself broadcasts the input.
inline Floats add_product_from(const float& input, Floats weights, Floats sums) {
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(input));
  return sums;
}

inline Floats add_product_from(const float& twins, Integers weights, Floats sums) {
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(twins));
  return sums;
}

// Sixteen of each, as the high and the low halves of the lanes.
inline Integers load_twins(const BFloat16* earlier, const BFloat16* later) {
  const __m256i first = _mm256_loadu_si256((const __m256i*)earlier), second = _mm256_loadu_si256((const __m256i*)later);
  const __m512i both = _mm512_inserti32x8(_mm512_castsi256_si512(first), second, 1);
  const Integers places = Integers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + kLanes;
  return (Integers)_mm512_permutexvar_epi16((__m512i)places, both);
}

#include "operations_table.h"

bool sums_in_order() {
  const Words first_bits = (Words)lane_numbers();
  Floats paired = {}, plain = {};
  for (uint32_t step = 0; step < 1024; ++step) {
    // Any signs and fractions, with magnitudes from 2^-7 to 2.
    const Words a = ((first_bits + step) * 0x9e3779b1u & 0x83ff83ff) | 0x3c003c00;
    const Words b = (a * 0x85ebca6bu & 0x83ff83ff) | 0x3c003c00;
    paired = add_product((Integers)a, (Integers)b, paired);
    plain = fma((Floats)(a & 0xffff0000), (Floats)(b & 0xffff0000), plain);
    plain = fma((Floats)(a << 16), (Floats)(b << 16), plain);
  }
  return std::memcmp(&paired, &plain, sizeof plain) == 0;
}

}  // namespace lockstep::avx512_bf16
LOCKSTEP_END_TARGET
#endif
