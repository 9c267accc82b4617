// Each encoding of quantised weights: how its codes are widened, multiplied and scaled.
//
// Integer and FP4 codes are never widened to floats. A group of inputs is rounded to 16-bit integers
// with a scale of its own, so the group's sum is an exact integer, and an instruction does twice the
// multiplications that it would with floats.

// What rounding did to one row's group of inputs.
struct InputGroup {
  float scale;
  float zero_factor;  // what each step of a weight's zero adds to the group's sum
};

// Scales with a word for each group. `words` are a panel's, from some column on.
struct WordScales {
  static constexpr int kGroupsInWord = 1;

  static Words scales_of(const uint32_t* words, int64_t group, int64_t) { return read_as<Words>(words + group * kPanelColumns); }
};

// A line is one word for each of a panel's columns. A word is used up in kSteps steps, and each
// step multiplies by one 32-bit factor made of the inputs. A group is a whole number of runs.
template <int kBits, int kRun = 32>
struct IntegerCodes : WordScales {
  using Word = uint32_t;
  using Sums = Integers;
  static constexpr int kRunInputs = kRun, kInputsInWord = 32 / kBits, kSteps = kInputsInWord / 2;
  static constexpr uint16_t kLargestCode = (1 << kBits) - 1;

  // A step takes one code from each half of the word.
  static Sums widen(const Word* words, int step) {
    const Shorts halves = read_as<Shorts>(words) >> (kBits * step);
    return (Integers)(step == kSteps - 1 ? halves : halves & kLargestCode);
  }

  static Sums multiply_add(const float* factor, Sums codes, Sums sums) {
    return add_pair_products(read_as<int32_t>(factor) + Integers{}, codes, sums);
  }

  static Floats add_group(Sums sums, Words scales, InputGroup inputs, Floats total) {
    const Floats zeros = __builtin_convertvector((Integers)(scales & kZeroMask), Floats);
    const Floats centred = fma(zeros, splat(inputs.zero_factor), __builtin_convertvector(sums, Floats));
    return fma(centred, (Floats)(scales & ~kZeroMask) * inputs.scale, total);
  }

  static InputGroup make_factors(const float* inputs, int64_t count, float* factors, int64_t run_stride) {
    const float peak = largest_magnitude(inputs, count);
    const float stretch = INT16_MAX / peak;
    int32_t total = 0;
    for (int64_t start = 0; start < count; start += kRunInputs, factors += run_stride) {
      int16_t rounded[kRunInputs], paired[kRunInputs];
      for (int i = 0; i < kRunInputs; ++i) total += rounded[i] = nearest_short(inputs[start + i] * stretch);
      for (int word = 0; word < kRunInputs; word += kInputsInWord) {
        LOCKSTEP_UNROLL
        for (int i = 0; i < kInputsInWord; ++i) paired[word + i] = rounded[word + i / 2 + i % 2 * kSteps];
      }
      std::memcpy(factors, paired, sizeof paired);
    }
    return {peak / INT16_MAX, -kZeroStep * total};
  }

  static float weight(Word word, int input, uint32_t scale) {
    const uint32_t bits = scale & ~kZeroMask;
    return ((word >> kBits * input & kLargestCode) - kZeroStep * (scale & kZeroMask)) * read_as<float>(&bits);
  }
};

struct Float8Codes : WordScales {
  using Word = uint16_t;
  using Sums = Floats;
  static constexpr int kRunInputs = 32, kInputsInWord = 2, kSteps = 2;

  static Sums widen(const Word* words, int step) {
    return shrunk_float8(read_as<HalfWords>(words) << (step == 0 ? 8 : 0));
  }

  static Sums multiply_add(const float* factor, Sums codes, Sums sums) { return fma(splat(*factor), codes, sums); }

  static Floats add_group(Sums sums, Words scales, InputGroup, Floats total) {
    return fma(sums, (Floats)scales * kFloat8Shrinkage, total);
  }

  static InputGroup make_factors(const float* inputs, int64_t count, float* factors, int64_t run_stride) {
    for (int64_t start = 0; start < count; start += kRunInputs, factors += run_stride) {
      std::copy_n(inputs + start, kRunInputs, factors);
    }
    return {};
  }

  static float weight(Word word, int input, uint32_t scale) {
    const Word words[kLanes] = {word};
    return widen(words, input)[0] * kFloat8Shrinkage * read_as<float>(&scale);
  }
};

// Twice an E2M1 number is an integer.
template <Encoding kEncoding>
struct Float4Codes : IntegerCodes<4, kEncoding == Encoding::nvfp4 ? 16 : 32> {
  static constexpr int kGroupsInWord = 4;
#define LOCKSTEP_DOUBLED_E2M1 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
  static constexpr int8_t kDoubled[] = {LOCKSTEP_DOUBLED_E2M1, LOCKSTEP_DOUBLED_E2M1, LOCKSTEP_DOUBLED_E2M1, LOCKSTEP_DOUBLED_E2M1};

  // A code is looked up in a half-word's high byte, and then shifted down with its sign.
  static Integers widen(const uint32_t* words, int step) {
    typedef int16_t Signed __attribute__((vector_size(4 * kLanes)));
    const Shorts halves = read_as<Shorts>(words), codes = step == 3 ? halves >> 4 : halves << (8 - 4 * step);
    return (Integers)((Signed)pick(read_as<Bytes>(kDoubled), (Bytes)(codes & 0x0f00)) >> 8);
  }

  // As floats, and halved.
  static Words scales_of(const uint32_t* words, int64_t group, int64_t lines) {
    const Words bytes = read_as<Words>(words + group / 4 * kPanelColumns) >> (8 * static_cast<int>(group % 4)) & 255;
    const Floats of_group = kEncoding == Encoding::mxfp4 ? (Floats)(bytes << 23) : shrunk_float8(__builtin_convertvector(bytes, HalfWords) << 8);
    const Floats of_row = read_as<Floats>(words + (lines - 1) * kPanelColumns);
    return (Words)(of_group * (of_row * (kEncoding == Encoding::mxfp4 ? 0.5f : 0.5f * kFloat8Shrinkage)));
  }

  static Floats add_group(Integers sums, Words scales, InputGroup inputs, Floats total) {
    return fma(__builtin_convertvector(sums, Floats), (Floats)scales * inputs.scale, total);
  }

  static float weight(uint32_t word, int input, uint32_t scale) { return kDoubled[word >> 4 * input & 15] * read_as<float>(&scale); }
};

template <class Body>
inline void with_codes(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::int4: return body(IntegerCodes<4>{});
    case Encoding::int8: return body(IntegerCodes<8>{});
    case Encoding::fp8: return body(Float8Codes{});
    case Encoding::mxfp4: return body(Float4Codes<Encoding::mxfp4>{});
    case Encoding::nvfp4: return body(Float4Codes<Encoding::nvfp4>{});
    default: return;  // rotated groups have a matmul of their own
  }
}
