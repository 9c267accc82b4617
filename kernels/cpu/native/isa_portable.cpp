#include "prelude.h"

// This is a last resort, and unrolled it would take longer to compile than all the others.
#undef LOCKSTEP_UNROLL
#define LOCKSTEP_UNROLL LOCKSTEP_PRAGMA(GCC unroll 1)

namespace lockstep::portable {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
struct TwoLines { Bytes first, second; };

inline Bytes pick(Bytes list, Bytes picks) {
  for (int i = 0; i < 16; ++i) picks[i] = list[picks[i]];
  return picks;
}

inline TwoLines join_bytes(Bytes low, Bytes high) {
  return {Bytes{low[0], high[0], low[1], high[1], low[2], high[2], low[3], high[3],
                low[4], high[4], low[5], high[5], low[6], high[6], low[7], high[7]},
          Bytes{low[8], high[8], low[9], high[9], low[10], high[10], low[11], high[11],
                low[12], high[12], low[13], high[13], low[14], high[14], low[15], high[15]}};
}

inline Floats fma(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

inline Floats add_product(Floats a, Floats b, Floats sums) { return fma(a, b, sums); }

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

inline Floats load_quarters(const float* source, int) { return Floats{source[0], source[1], source[2], source[3]}; }

inline Integers add_byte_products(Bytes codes, Bytes inputs, Integers sums) {
  typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  typedef int16_t Signed __attribute__((vector_size(4 * kLanes)));
  sums = add_pair_products((Integers)((Halves)codes & 255), (Integers)((Signed)((Halves)inputs << 8) >> 8), sums);
  return add_pair_products((Integers)((Halves)codes >> 8), (Integers)((Signed)inputs >> 8), sums);
}

#include "byte_sums_32.h"

#include "operations_table.h"

}  // namespace lockstep::portable
