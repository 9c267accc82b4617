// Groups of 32 numbers, rotated and rounded to bytes: how W8A8 and W4A8 treat weights and inputs alike.
//
// A Hadamard rotation of both leaves their dot product as it is, and spreads an outlier over its group.
//
// Without VNNI, bytes are multiplied in pairs into 16-bit sums, which usually have to be widened at every
// step. Here each such sum takes half of a group, and the scales keep that half's Euclidean norm at most
// 181 on either side. By Cauchy-Schwarz the sum is then at most 181^2 < 2^15, so it is widened only once,
// and equals the 32-bit sum that other instruction sets find.

constexpr int kGroupsInRegister = kLanes / 4;
constexpr float kLargestNorm = 179;    // rounding sixteen numbers adds at most 2
constexpr float kLeastScale = 1e-15f;  // whatever has a square that underflows then rounds to 0

template <int kApart, class Vector, size_t... kLane>
LOCKSTEP_INLINE Vector swapped(Vector values, std::index_sequence<kLane...>) { return Vector{values[kLane ^ kApart]...}; }

template <int kApart, class Vector>
LOCKSTEP_INLINE Vector swapped(Vector values) { return swapped<kApart>(values, std::make_index_sequence<kLanes>{}); }

// These two give each of a group's four lanes the group's result.
template <class Vector>
LOCKSTEP_INLINE Vector group_sum(Vector values) {
  values += swapped<1>(values);
  return values + swapped<2>(values);
}

LOCKSTEP_INLINE Floats group_max(Floats values) {
  values = max(values, swapped<1>(values));
  return max(values, swapped<2>(values));
}

inline Floats magnitude(Floats values) { return (Floats)((Words)values & INT32_MAX); }
inline Integers nearest_integers(Floats values) { return (Integers)(values + kRounder) - (Integers)splat(kRounder); }

// As many groups as lie side by side in a register. Each has four lanes of eight registers, and a lane of
// four consecutive registers becomes a word of codes. So parts 0, 1, 4 and 5 meet in one 16-bit sum.
struct RotatedGroups {
  Floats parts[8];

  // Past `count`, zeros stand in. Applied twice, the rotation multiplies by 32.
  LOCKSTEP_INLINE RotatedGroups(const float* values, int64_t count) {
    float padded[kGroupsInRegister * kRotatedGroup];
    if (count < kGroupsInRegister * kRotatedGroup) {
      std::fill(std::copy_n(values, count, padded), std::end(padded), 0.0f);
      values = padded;
    }
    const Integers lanes = __builtin_convertvector(lane_numbers(), Integers);
    const Floats odd = (lanes & 1) != 0 ? splat(-1) : splat(1), upper = (lanes & 2) != 0 ? splat(-1) : splat(1);
    LOCKSTEP_UNROLL
    for (int part = 0; part < 8; ++part) {
      const Floats first = load_quarters(values + 4 * part, kRotatedGroup), second = fma(first, odd, swapped<1>(first));
      parts[part] = fma(second, upper, swapped<2>(second));
    }
    LOCKSTEP_UNROLL
    for (int apart = 1; apart < 8; apart *= 2) {
      LOCKSTEP_UNROLL
      for (int part = 0; part < 8; ++part) {
        if (part & apart) continue;
        const Floats low = parts[part], high = parts[part + apart];
        parts[part] = low + high, parts[part + apart] = low - high;
      }
    }
  }

  // The least scale for 8 bits, or a NaN if the group has one. An input also keeps each pair's sum
  // within a byte, or else its products with two unsigned bytes would saturate.
  template <bool kIsInput>
  LOCKSTEP_INLINE Floats byte_scale() const {
    Floats peak = splat(kLeastScale * INT8_MAX), squares[2] = {};
    LOCKSTEP_UNROLL
    for (int part = 0; part < 8; part += 2) {
      const Floats first = parts[part], second = parts[part + 1];
      peak = max(peak, max(magnitude(first), magnitude(second)));
      if constexpr (kIsInput) peak = max(peak, magnitude(first + second));
      squares[part / 2 % 2] = fma(second, second, fma(first, first, squares[part / 2 % 2]));
    }
    Floats norm = max(group_sum(squares[0]), group_sum(squares[1]));
    for (int lane = 0; lane < kLanes; ++lane) norm[lane] = std::sqrt(norm[lane]);
    return max(group_max(peak) * (1.0f / INT8_MAX), norm * (1 / kLargestNorm));
  }
};

// The low bytes of four parts' codes, as words.
LOCKSTEP_INLINE Words packed_bytes(const Integers* codes) {
  return ((Words)codes[0] & 255) | ((Words)codes[1] & 255) << 8 | ((Words)codes[2] & 255) << 16 | (Words)codes[3] << 24;
}

// Stores one group's four words.
LOCKSTEP_INLINE void store_quarter(void* target, Words words, int group) {
  std::memcpy(target, reinterpret_cast<const char*>(&words) + 16 * group, 16);
}
