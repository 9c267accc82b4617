// AVX-512's integer dot products.

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  return (Integers)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

inline Integers add_byte_products(Bytes codes, Bytes inputs, Integers sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));  // GCC would copy the sums at every step
  return sums;
}

#include "byte_sums_32.h"
