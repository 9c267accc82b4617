// Vector arithmetic whose results do not depend on the width of a register.

typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

template <class To>
inline To read_as(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats load(const float* source) { return read_as<Floats>(source); }
inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

inline Floats load(const BFloat16* source) {
  return (Floats)(__builtin_convertvector(read_as<HalfWords>(source), Words) << 16);
}

// An E4M3 number's exponent and fraction, moved into a half, read as that number over 256.
constexpr float kFloat8Shrinkage = 256;

inline Floats shrunk_float8(HalfWords high_bytes) {
  typedef int16_t Signed __attribute__((vector_size(2 * kLanes)));
  const HalfWords halves = (HalfWords)((Signed)high_bytes >> 1) & 0xbf80;
  return load(read_as<std::array<Float16, kLanes>>(&halves).data());
}

inline Floats load(const Float8* source) {
  typedef uint8_t Codes __attribute__((vector_size(kLanes)));
  return shrunk_float8(__builtin_convertvector(read_as<Codes>(source), HalfWords) << 8) * kFloat8Shrinkage;
}

// The tail of a row goes through the same vector arithmetic as the rest, padded with `filler`.
inline Floats load_up_to(const float* source, int64_t count, float filler) {
  if (count >= kLanes) return load(source);
  Floats values = splat(filler);
  for (int lane = 0; lane < count; ++lane) values[lane] = source[lane];
  return values;
}

inline void store_up_to(float* target, int64_t count, Floats values) {
  if (count >= kLanes) return store(target, values);
  for (int lane = 0; lane < count; ++lane) target[lane] = values[lane];
}

inline Floats lane_numbers() {
  static constexpr float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

inline float largest_lane(Floats values) {
  typedef float Quarter __attribute__((vector_size(16)));
  Quarter parts[kLanes / 4];
  std::memcpy(parts, &values, sizeof values);
  LOCKSTEP_UNROLL
  for (int part = 1; part < kLanes / 4; ++part) parts[0] = parts[0] > parts[part] ? parts[0] : parts[part];
  return std::max(std::max(parts[0][0], parts[0][1]), std::max(parts[0][2], parts[0][3]));
}

// Never so small that dividing by it overflows. A NaN if there is one: its bits, without the sign,
// are above any number's.
inline float largest_magnitude(const float* values, int64_t count) {
  int32_t bits = 0;
  for (int64_t i = 0; i < count; ++i) bits = std::max(bits, read_as<int32_t>(values + i) & INT32_MAX);
  return std::max(read_as<float>(&bits), 1e-30f);
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

inline int16_t nearest_short(float value) {
  const float rounded = value + kRounder;
  return static_cast<int16_t>(read_as<int32_t>(&rounded));
}

// A long sum is always sixteen interleaved partial sums, folded in halves at the end.
constexpr int kStrands = 16;

inline float fold_strands(float* strands) {
  for (int half = kStrands / 2; half > 0; half /= 2) {
    for (int strand = 0; strand < half; ++strand) strands[strand] += strands[strand + half];
  }
  return strands[0];
}

// `terms(start)` gives the terms from `start` on, and zero for those past `count`.
template <class Terms>
inline float sum_of(int64_t count, const Terms& terms) {
  Floats parts[kStrands / kLanes] = {};
  for (int64_t start = 0; start < count; start += kStrands) {
    LOCKSTEP_UNROLL
    for (int part = 0; part < kStrands / kLanes; ++part) parts[part] += terms(start + part * kLanes);
  }
  float strands[kStrands];
  std::memcpy(strands, parts, sizeof strands);
  return fold_strands(strands);
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where seven Taylor terms are good to the last bit or so.
// Results below e^-80 are zero, which keeps slow subnormal numbers out of later products.
inline Floats exp(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88.0f) : x;
  const Floats rounded = fma(bounded, splat(1.44269504f), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fma(n, splat(1.90465430e-9f), fma(n, splat(-0.693147182f), bounded));
  Floats series = splat(1.0f / 5040);
  LOCKSTEP_UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Floats power_of_two = (Floats)(((Words)rounded + 127) << 23);
  return x < -80.0f ? Floats{} : series * power_of_two;
}

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  return read_as<float>(&bits);
}

inline float widen(Float16 value) {
  const Float16 lanes[kLanes] = {value};
  return load(lanes)[0];
}

// Narrowing rounds to nearest, ties to even.
inline void narrow(float value, float& target) { target = value; }

inline void narrow(float value, BFloat16& target) {
  const uint32_t bits = read_as<uint32_t>(&value);
  target.bits = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  target = zero_if_tiny(target);  // it will be a factor
}

// Saturates at the largest finite half.
inline void narrow(float value, Float16& target) {
  const float magnitude = std::min(65504.0f, std::fabs(value));
  const uint32_t rebiased = read_as<uint32_t>(&magnitude) - (112u << 23);
  const uint32_t bits = magnitude < 0x1p-14f
                            ? static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f))
                            : (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
  target.bits = bits | (std::signbit(value) ? 0x8000 : 0);
}

// The magnitude must be at most 448.
inline void narrow(float value, Float8& target) {
  const float magnitude = std::fabs(value);
  const uint32_t rebiased = read_as<uint32_t>(&magnitude) - (120u << 23);
  const uint32_t bits = magnitude < 0x1p-6f ? nearest_short(magnitude * 0x1p9f) : (rebiased + 0x7ffff + (rebiased >> 20 & 1)) >> 20;
  target.bits = bits | (std::signbit(value) ? 0x80 : 0);
}

inline void narrow(float value, int8_t& target) { target = static_cast<int8_t>(nearest_short(value)); }

// Turn run-time choices into template arguments.
template <class Body>
inline void with_element(Element element, const Body& body) {
  switch (element) {
    case Element::float32: return body(float{});
    case Element::bfloat16: return body(BFloat16{});
    case Element::float16: return body(Float16{});
  }
}

template <class Body>
inline void with_element(const Cache& cache, const Body& body) {
  cache.element ? with_element(*cache.element, body) : cache.is_float8 ? body(Float8{}) : body(int8_t{});
}

template <int kMost, class Body>
inline void with_count(int64_t count, const Body& body) {
  if (count == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

// Shares out rows of `width` cheap elements, in tasks big enough to be worth another thread.
template <class Body>
inline void for_each_row(ThreadPool& pool, int64_t count, int64_t width, const Body& body) {
  const int64_t rows_per_task = ceil_div(8192, std::max<int64_t>(width, 1));
  pool.for_each(ceil_div(count, rows_per_task), [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) body(row);
  });
}

// The calling thread's working memory, aligned to a cache line and valid until it asks again.
inline float* scratch_floats(int64_t count) {
  struct alignas(64) Line { float values[16]; };
  static thread_local std::vector<Line> lines(1);
  if (static_cast<int64_t>(lines.size()) * 16 < count) lines.resize(ceil_div(count, 16));
  return lines[0].values;
}
