#include "prelude.h"

#if defined(__x86_64__)
LOCKSTEP_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
namespace lockstep::avx512 {

#include "avx512.h"

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  sums += (Integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sums));  // or else the compiler regroups the additions, and runs out of registers
  return sums;
}

inline Integers pair_products(Bytes codes, Bytes inputs) { return (Integers)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs); }

#include "byte_sums_16.h"

#include "operations_table.h"

}  // namespace lockstep::avx512
LOCKSTEP_END_TARGET
#endif
