// What the two AVX-512 instruction sets share.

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
