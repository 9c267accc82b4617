#include "prelude.h"

namespace lockstep::portable {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));

inline Floats fma(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

// Moves exponent and fraction into place and corrects the bias. Stored halves are always finite.
inline Floats load(const Float16* source) {
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  const Words bits = {source[0].bits, source[1].bits, source[2].bits, source[3].bits};
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

inline Floats load(const int8_t* source) {
  return __builtin_convertvector(Integers{source[0], source[1], source[2], source[3]}, Floats);
}

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  const auto low = [](Integers pairs) { return (Integers)((Words)pairs << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
}

#include "operations_table.h"

}  // namespace lockstep::portable
