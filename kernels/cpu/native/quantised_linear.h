// The matmul with quantised weights. Each output adds its groups from first to last, and each
// group is summed on its own and then scaled.
//
// Integer codes are never widened to floats. A group of inputs is rounded to 16-bit integers with a
// scale of its own, so the group's sum is an exact integer, and an instruction does twice the
// multiplications that it would with floats.

// What rounding did to one row's group of inputs.
struct InputGroup {
  float scale;
  float zero_factor;  // what each step of a weight's zero adds to the group's sum
};

// A line is one word for each of a panel's columns. A word is used up in kSteps steps, and each
// step multiplies by one 32-bit factor made of the inputs.
template <int kBits>
struct IntegerCodes {
  using Word = uint32_t;
  using Sums = Integers;
  static constexpr int kInputsInWord = 32 / kBits, kSteps = kInputsInWord / 2;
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

struct Float8Codes {
  using Word = uint16_t;
  using Sums = Floats;
  static constexpr int kInputsInWord = 2, kSteps = 2;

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

template <class Body>
inline void with_codes(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::int4: return body(IntegerCodes<4>{});
    case Encoding::int8: return body(IntegerCodes<8>{});
    case Encoding::fp8: return body(Float8Codes{});
  }
}

// Some rows against one bundle. It is the `turn`th of `turns` tiles that meet that bundle in a row.
struct Tile {
  int64_t first_row, turn, turns;
  Bundle bundle;

  // A lone tile is bound by memory and reads just ahead of itself. Several are bound by arithmetic,
  // and each fetches its part of the next panel.
  template <int kMembers, class Word>
  Lookahead look_ahead(const Word* panel, int64_t lines) const {
    constexpr int64_t kBytes = kPanelColumns * sizeof(Word);
    const char* start = reinterpret_cast<const char*>(panel);
    if (kMembers > 1 || turns == 1) return {start + Lookahead::kBytes / kMembers, kBytes};
    const int64_t stride = ceil_div(kBytes, turns);
    return {start + lines * (kBytes + turn * stride), stride};
  }
};

template <class Codes>
class QuantisedMatmul {
  using Word = typename Codes::Word;
  using Sums = typename Codes::Sums;
  static constexpr int kRunLines = kRunInputs / Codes::kInputsInWord;
  static constexpr int kRunFactors = kRunLines * Codes::kSteps;
  static constexpr int kTileRows = kAccumulators / 2;
  static constexpr int64_t kBandBytes = 384 << 10;  // of factors; they stay in L2 while the weights pass

 public:
  QuantisedMatmul(QuantisedPanels panels, int64_t rows)
      : panels_(panels), tiles_(rows, kTileRows), group_runs_(panels.group_size / kRunInputs),
        runs_(panels.groups * group_runs_),
        factors_(scratch_floats(rows * (runs_ * kRunFactors + 2 * panels.groups))),
        input_groups_(factors_ + rows * runs_ * kRunFactors) {}

  void run(ThreadPool& pool, Input in, Epilogue epilogue, Output out) const {
    pool.for_each(tiles_.count, [&](int64_t tile) {
      for (int64_t row = 0; row < tiles_.height(tile); ++row) prepare(in, tiles_.start(tile), tiles_.height(tile), row);
    });
    const RowParts bands(tiles_.count, std::max<int64_t>(4, kBandBytes / (4 * kTileRows * (runs_ * kRunFactors + 1))));
    const int members = bundle_for(in.count);  // more than one only if there is one tile
    for_each_bundle(pool, bands.count, panels_.count, members, [&](int64_t band, Bundle bundle) {
      for (int64_t turn = 0; turn < bands.height(band); ++turn) {
        const int64_t first_row = tiles_.start(bands.start(band) + turn), height = tiles_.height(bands.start(band) + turn);
        alignas(64) float sums[kTileRows][kPanelColumns];
        with_count<kTileRows>(height, [&](auto rows) { multiply<rows()>({first_row, turn, bands.height(band), bundle}, sums); });
        for (int member = 0; member < members && bundle.has(member); ++member) {
          finish(sums[member * height], kPanelColumns, epilogue, bundle.panel(member), out.part(first_row, height));
        }
      }
    });
  }

 private:
  void prepare(Input in, int64_t first_row, int64_t height, int64_t row) const {
    const int64_t size = panels_.group_size, run_stride = height * kRunFactors;
    const float* const source = in[first_row + row];
    float* const factors = factors_ + (first_row * runs_ + row) * kRunFactors;
    for (int64_t group = 0; group < panels_.groups; ++group) {
      const int64_t start = group * size;
      const float* inputs = source + start;
      float gathered[kLargestGroup];
      if (panels_.order || start + size > in.width) {
        for (int64_t k = start; k < start + size; ++k) {
          gathered[k - start] = k >= in.width ? 0 : source[panels_.order ? panels_.order[k] : k];
        }
        inputs = gathered;
      }
      const InputGroup made = Codes::make_factors(inputs, size, factors + group * group_runs_ * run_stride, run_stride);
      std::memcpy(input_groups_ + 2 * (first_row * panels_.groups + group * height + row), &made, sizeof made);
    }
  }

  // totals: [bundle][kRows]. Many rows take several passes over their panel.
  template <int kRows>
  void multiply(Tile tile, float (*totals)[kPanelColumns]) const {
    constexpr int kBundle = bundle_for(kRows), kVectorsInPanel = kPanelColumns / kLanes;
    constexpr int kVectors = kRows * kVectorsInPanel < kAccumulators ? kVectorsInPanel : 2;
    const int64_t lines = runs_ * kRunLines;
    const Word* codes[kBundle];
    const uint32_t* scales[kBundle];
    Lookahead codes_ahead[kBundle], scales_ahead[kBundle];
    LOCKSTEP_UNROLL
    for (int member = 0; member < kBundle; ++member) {
      codes[member] = static_cast<const Word*>(panels_.codes) + tile.bundle.panel(member) * lines * kPanelColumns;
      scales[member] = panels_.scales + tile.bundle.panel(member) * panels_.groups * kPanelColumns;
      codes_ahead[member] = tile.look_ahead<kBundle>(codes[member], lines);
      scales_ahead[member] = tile.look_ahead<kBundle>(scales[member], panels_.groups);
    }
    const float* const factors = factors_ + tile.first_row * runs_ * kRunFactors;
    const float* const input_groups = input_groups_ + 2 * tile.first_row * panels_.groups;

    std::fill_n(totals[0], kBundle * kRows * kPanelColumns, 0.0f);
    for (int64_t group = 0; group < panels_.groups; ++group) {
      for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
        Sums sums[kBundle][kRows][kVectors] = {};
        for (int64_t run = group * group_runs_; run < (group + 1) * group_runs_; ++run) {
          LOCKSTEP_PRAGMA(GCC unroll 1)
          for (int line = 0; line < kRunLines; ++line) {
            LOCKSTEP_UNROLL
            for (int member = 0; member < kBundle; ++member) {
              codes_ahead[member].template fetch<kPanelColumns * sizeof(Word)>(run * kRunLines + line);
              add_line(codes[member] + (run * kRunLines + line) * kPanelColumns + column,
                       factors + run * kRows * kRunFactors + line * Codes::kSteps, sums[member]);
            }
          }
        }
        LOCKSTEP_UNROLL
        for (int member = 0; member < kBundle; ++member) {
          scales_ahead[member].template fetch<kPanelColumns * sizeof(uint32_t)>(group);
          add_group(sums[member], scales[member] + group * kPanelColumns + column, input_groups + 2 * group * kRows,
                    totals[member * kRows] + column);
        }
      }
    }
  }

  template <int kRows, int kVectors>
  static LOCKSTEP_INLINE void add_group(const Sums (&sums)[kRows][kVectors], const uint32_t* scales,
                                        const float* input_groups, float* totals) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words words = read_as<Words>(scales + v * kLanes);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        float* const total = totals + row * kPanelColumns + v * kLanes;
        store(total, Codes::add_group(sums[row][v], words, read_as<InputGroup>(input_groups + 2 * row), load(total)));
      }
    }
  }

  template <int kRows, int kVectors>
  static LOCKSTEP_INLINE void add_line(const Word* words, const float* factors, Sums (&sums)[kRows][kVectors]) {
    LOCKSTEP_UNROLL
    for (int step = 0; step < Codes::kSteps; ++step) {
      Sums codes[kVectors];
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) codes[v] = Codes::widen(words + v * kLanes, step);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = Codes::multiply_add(factors + row * kRunFactors + step, codes[v], sums[row][v]);
        }
      }
    }
  }

  const QuantisedPanels panels_;
  const RowParts tiles_;
  const int64_t group_runs_, runs_;
  float* const factors_;       // each tile as [runs][height][kRunFactors]
  float* const input_groups_;  // each tile as [groups][height] of InputGroup
};

void quantised_linear(ThreadPool& pool, Input in, QuantisedPanels panels, Epilogue epilogue, Output out) {
  if (in.count == 0) return;
  with_codes(panels.encoding, [&](auto codes) {
    QuantisedMatmul<decltype(codes)>(panels, in.count).run(pool, in, epilogue, out);
  });
}
