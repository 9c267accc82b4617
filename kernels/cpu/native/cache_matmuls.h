// Attention's two matmuls, in which rows of factors meet lines of the cache.

// One line at a time, as floats.
template <class Element>
struct SingleLines {
  using Stored = Element;
  static constexpr int kLines = 1;

  static Floats read(const Stored* line, const Stored*) { return load(line); }
  static Floats arrange(Floats factors) { return factors; }
};

#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16
// Two at a time. Each pair of rounded factors is packed into the first one's 32 bits.
struct PairedLines {
  using Stored = BFloat16;
  static constexpr int kLines = 2;

  static Integers read(const Stored* line, const Stored* next) { return load_twins(line, next); }
  static Floats arrange(Floats factors) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
    return (Floats)((Pairs)factors | (Pairs)factors >> 48);
  }
};
#endif

template <class Body>
inline void with_lines(const Cache& cache, const Body& body) {
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16
  if (cache.inputs == Inputs::paired) return body(PairedLines{});
#endif
  with_element(cache, [&](auto stored) { body(SingleLines<decltype(stored)>{}); });
}

inline Floats zero_below(float least, Floats values) { return (Floats)((Words)values & INT32_MAX) < least ? Floats{} : values; }

// To bfloat16, in place.
template <class Lines>
inline void round_factors(float* factors, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load(factors + i);
    const Words bits = (Words)(values == values ? values : splat(NAN)), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    store(factors + i, Lines::arrange(zero_below(widen(kLeastFactor), (Floats)rounded)));
  }
}

// sums[q][v] += factors[q][step] * (what is at address(step, v)), one step after another. Lines lie
// `apart`. An odd one at the end is paired with zeros.
template <class Lines, int kQueries, int kVectors, class Address>
LOCKSTEP_INLINE void accumulate(Floats (&sums)[kQueries][kVectors], const float* factors, int64_t stride, int64_t steps,
                                int64_t apart, const Address& address) {
  static constexpr typename Lines::Stored kZeros[kLanes] = {};
  for (int64_t step = 0; step < steps; step += Lines::kLines) {
    decltype(Lines::read(nullptr, nullptr)) vectors[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto* line = address(step, v);
      vectors[v] = Lines::read(line, step + 1 < steps ? line + apart : kZeros);
    }
    LOCKSTEP_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      const auto factor = splat(factors[q * stride + step], vectors[0]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[q][v] = add_product(factor, vectors[v], sums[q][v]);
    }
  }
}
