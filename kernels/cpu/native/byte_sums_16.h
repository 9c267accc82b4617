// Dot products of bytes without VNNI: a lane holds two 16-bit sums, which may wrap on the way.
// The instruction set provides `pair_products`, of unsigned and signed bytes.

inline Integers first_byte_sums(Integers low, Integers high) { return (low & 0xffff) | high * 0x10000; }

inline Integers add_byte_products(Bytes codes, Bytes inputs, Integers sums) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof sums)));
  sums = (Integers)((Halves)sums + (Halves)pair_products(codes, inputs));
  asm("" : "+v"(sums));  // or else the compiler regroups the additions, and runs out of registers
  return sums;
}

inline Floats scaled_byte_sums(Integers sums, Integers scales) {
  return __builtin_convertvector(add_pair_products(sums, first_byte_sums(scales, scales), Integers{}), Floats);
}
