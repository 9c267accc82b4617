// Dot products of bytes into one 32-bit sum for each lane. The instruction set provides `add_byte_products`.

inline Integers first_byte_sums(Integers low, Integers high) { return low + high; }

inline Floats scaled_byte_sums(Integers sums, Integers scales) {
  return __builtin_convertvector(sums, Floats) * __builtin_convertvector(scales, Floats);
}
