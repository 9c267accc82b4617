// What the AVX-512 instruction sets share.

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
struct TwoLines { Bytes first, second; };

inline Bytes pick(Bytes lists, Bytes picks) { return (Bytes)_mm512_shuffle_epi8((__m512i)lists, (__m512i)picks); }

inline TwoLines join_bytes(Bytes low, Bytes high) {
  return {(Bytes)_mm512_unpacklo_epi8((__m512i)low, (__m512i)high), (Bytes)_mm512_unpackhi_epi8((__m512i)low, (__m512i)high)};
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Left to itself in an unrolled loop, GCC moves sums from register to register.
inline Floats add_product(Floats a, Floats b, Floats sums) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline Floats load(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline Floats load(const int8_t* source) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return __builtin_convertvector((Integers)_mm512_maskz_cvtepi8_epi32(0xffff, bytes), Floats);
}

inline Floats load_quarters(const float* source, int apart) {
  const __m256 low = _mm256_loadu2_m128(source + apart, source), high = _mm256_loadu2_m128(source + 3 * apart, source + 2 * apart);
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
