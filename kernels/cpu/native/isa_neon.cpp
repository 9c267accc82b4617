#include "prelude.h"

#if defined(__aarch64__)
#if defined(__clang__)
LOCKSTEP_BEGIN_TARGET("dotprod")
#else
LOCKSTEP_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace lockstep::neon {

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
struct TwoLines { Bytes first, second; };

inline Bytes pick(Bytes list, Bytes picks) { return (Bytes)vqtbl1q_u8((uint8x16_t)list, (uint8x16_t)picks); }

inline TwoLines join_bytes(Bytes low, Bytes high) {
  return {(Bytes)vzip1q_u8((uint8x16_t)low, (uint8x16_t)high), (Bytes)vzip2q_u8((uint8x16_t)low, (uint8x16_t)high)};
}

inline Floats fma(Floats a, Floats b, Floats c) { return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
inline Floats add_product(Floats a, Floats b, Floats sums) { return fma(a, b, sums); }

inline Floats load(const Float16* source) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&source->bits))); }

inline Floats load(const int8_t* source) {
  uint32_t word;
  std::memcpy(&word, source, sizeof word);
  return (Floats)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word)))));
}

inline Floats load_quarters(const float* source, int) { return (Floats)vld1q_f32(source); }

inline Integers add_pair_products(Integers a, Integers b, Integers sums) {
  const int16x8_t first = (int16x8_t)a, second = (int16x8_t)b;
  return sums + (Integers)vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)), vmull_high_s16(first, second));
}

// The instruction takes two signed bytes, so the codes lose their offset here, and no sum has to make up for it.
inline Integers first_byte_sums(Integers, Integers) { return Integers{}; }

inline Integers add_byte_products(Bytes codes, Bytes inputs, Integers sums) {
  return (Integers)vdotq_s32((int32x4_t)sums, (int8x16_t)(codes ^ kCodeOffset), (int8x16_t)inputs);
}

inline Floats scaled_byte_sums(Integers sums, Integers scales) { return __builtin_convertvector(sums * scales, Floats); }

#include "operations_table.h"

}  // namespace lockstep::neon
LOCKSTEP_END_TARGET
#endif
