// The W8A8 and W4A8 matmul. A group's dot product is an exact integer. It is multiplied by the weights'
// integer scale, which is exact too, and then added to one chain of fused multiply-adds, first group to last.

// One row's group of inputs.
struct ByteInputs {
  uint32_t words[kRotatedGroup / 4];
  int32_t first_sum;  // takes the codes' offset out again
  float scale;
};

// A group's codes for some of a panel's columns, as a register of unsigned bytes for each word of inputs.
struct EightBitCodes {
  static constexpr int kLines = 8;  // in a group

  LOCKSTEP_INLINE Bytes read(const uint32_t* lines, int word) const { return read_as<Bytes>(lines + word * kPanelColumns); }
};

struct FourBitCodes {
  static constexpr int kLines = 4;
  const Bytes levels;

  FourBitCodes() : levels(byte_table([](int code) { return kLevels[code] + kCodeOffset; })) {}

  LOCKSTEP_INLINE Bytes read(const uint32_t* lines, int word) const {
    return pick(levels, (Bytes)(read_as<Words>(lines + word % 4 * kPanelColumns) >> (word / 4 * 4)) & 15);
  }
};

class RotatedMatmul {
  static constexpr int kVectors = std::max(2, kLineBytes / (4 * kLanes)), kTileRows = kAccumulators / kVectors;
  static constexpr int64_t kBandBytes = 192 << 10;  // of inputs; they stay in L2 while the weights pass
  static constexpr int kLineWords = kPanelColumns;
  static constexpr int kCodesAhead = 1024, kCodesAheadOnZen = 4096, kScalesAhead = 384;  // bytes

  enum class Level { two = 2, one = 3 };  // of the cache that is fetched into

  // What a tile reads of one panel. For each cache line of codes, it fetches at `ahead` and moves that on.
  struct Stream {
    const uint32_t *codes, *scales;
    const char* ahead;
    int64_t stride;
  };

 public:
  RotatedMatmul(QuantisedPanels panels, int64_t rows)
      : panels_(panels), tiles_(rows, kTileRows),
        inputs_(reinterpret_cast<ByteInputs*>(scratch_floats(rows * panels.groups * sizeof(ByteInputs) / sizeof(float)))) {}

  template <class Codes>
  void run(ThreadPool& pool, Input in, Epilogue epilogue, Output out) const {
    pool.for_each(tiles_.count, [&](int64_t tile) {
      const int64_t first = tiles_.start(tile), height = tiles_.height(tile);
      for (int64_t row = 0; row < height; ++row) round_inputs(in[first + row], inputs_ + first * panels_.groups + row, height);
    });
    if (tiles_.count == 1) {
      return for_each_bundle(pool, 1, panels_.count, members_for(this_core(), in.count), [&](int64_t, Bundle bundle) {
        multiply_lone_tile<Codes>(bundle, epilogue, out);
      });
    }
    const RowParts bands(tiles_.count, std::max<int64_t>(8, kBandBytes / (kTileRows * panels_.groups * sizeof(ByteInputs) + 1)));
    for_each_bundle(pool, bands.count, panels_.count, 1, [&](int64_t band, Bundle bundle) {
      multiply_band<Codes>(bands.start(band), bands.height(band), bundle.first, epilogue, out);
    });
  }

 private:
  void round_inputs(const float* row, ByteInputs* target, int64_t stride) const {
    for (int64_t first = 0; first < panels_.groups; first += kGroupsInRegister) {
      const RotatedGroups groups(row + first * kRotatedGroup, panels_.depth - first * kRotatedGroup);
      const Floats scale = groups.byte_scale<true>(), stretch = 1.0f / scale;
      Integers codes[8];
      LOCKSTEP_UNROLL
      for (int part = 0; part < 8; ++part) codes[part] = nearest_integers(groups.parts[part] * stretch);
      const auto offset = [&](int part) { return group_sum(codes[part] + codes[part + 1] + codes[part + 4] + codes[part + 5]) * -kCodeOffset; };
      const Integers first_sums = first_byte_sums(offset(0), offset(2));
      const Words low = packed_bytes(codes), high = packed_bytes(codes + 4);
      LOCKSTEP_UNROLL
      for (int group = 0; group < kGroupsInRegister; ++group) {
        if (first + group == panels_.groups) break;
        ByteInputs& made = target[(first + group) * stride];
        store_quarter(made.words, low, group), store_quarter(made.words + 4, high, group);
        made.first_sum = first_sums[4 * group], made.scale = scale[4 * group];
      }
    }
  }

  Stream stream_of(int64_t panel) const {
    const QuantisedPanels one = panels_.part(0, panel, 1);
    return {static_cast<const uint32_t*>(one.codes), one.scales, static_cast<const char*>(one.codes) + kCodesAhead, kLineBytes};
  }

  // Few rows are bound by memory, so most cores read several panels at once, and each just ahead of itself.
  template <class Codes>
  void multiply_lone_tile(Bundle bundle, Epilogue epilogue, Output out) const {
    with_count<kTileRows>(out.count, [&](auto rows) {
      constexpr int kMembers = bundle_for(rows());
      Stream streams[kMembers];
      int members = 0;
      for (; members < kMembers && bundle.has(members); ++members) streams[members] = stream_of(bundle.panel(members));
      if (this_core() == Core::zen) streams[0].ahead += kCodesAheadOnZen - kCodesAhead;  // its only stream
      alignas(64) float totals[kMembers * rows()][kPanelColumns];
      multiply<Codes, rows(), Level::one>(inputs_, streams, members, totals);
      for (int member = 0; member < members; ++member) finish(totals[member * rows()], kPanelColumns, epilogue, bundle.panel(member), out);
    });
  }

  // Many rows are bound by arithmetic. Each of their tiles fetches its part of the next panel.
  template <class Codes>
  void multiply_band(int64_t first_tile, int64_t tiles, int64_t panel, Epilogue epilogue, Output out) const {
    Stream stream = stream_of(panel);
    stream.codes = as_bytes(Codes{}, stream.codes);
    stream.ahead += panels_.column_bytes() * kPanelColumns - kCodesAhead;
    stream.stride = ceil_div(kLineBytes * Codes::kLines, EightBitCodes::kLines * tiles);
    for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
      const int64_t first = tiles_.start(tile), height = tiles_.height(tile);
      fetch_outputs(epilogue, panel, out.part(first, height));
      alignas(64) float totals[kTileRows][kPanelColumns];
      with_count<kTileRows>(height, [&](auto rows) {
        multiply<EightBitCodes, rows(), Level::two>(inputs_ + first * panels_.groups, &stream, 1, totals);
      });
      finish(totals[0], kPanelColumns, epilogue, panel, out.part(first, height));
    }
  }

  const uint32_t* as_bytes(EightBitCodes, const uint32_t* lines) const { return lines; }

  // Looked up once for all the tiles. Valid until this thread asks again.
  const uint32_t* as_bytes(FourBitCodes codes, const uint32_t* lines) const {
    struct alignas(64) Group { uint32_t words[EightBitCodes::kLines][kLineWords]; };
    static thread_local std::vector<Group> groups;
    groups.resize(std::max<size_t>(groups.size(), panels_.groups + 1));
    for (Group *group = groups.data(), *const end = group + panels_.groups; group < end; ++group, lines += codes.kLines * kLineWords) {
      LOCKSTEP_UNROLL
      for (int word = 0; word < EightBitCodes::kLines; ++word) {
        LOCKSTEP_UNROLL
        for (int column = 0; column < kPanelColumns; column += kLanes) {
          const Bytes bytes = codes.read(lines + column, word);
          std::memcpy(&group->words[word][column], &bytes, sizeof bytes);
        }
      }
    }
    return groups[0].words[0];
  }

  // inputs: [groups][kRows]. totals: [members][kRows].
  template <class Codes, int kRows, Level kLevel>
  __attribute__((noinline)) void multiply(const ByteInputs* inputs, Stream* streams, int members, float (*totals)[kPanelColumns]) const {
    const Codes codes;
    LOCKSTEP_UNROLL
    for (int start = 0; start < members * kRows * kPanelColumns; start += kLanes) store(totals[0] + start, Floats{});
    for (uint64_t group = 0, groups = panels_.groups; group < groups; ++group, inputs += kRows) {
      for (int member = 0; member < members; ++member) {
        Stream stream = streams[member];
        __builtin_prefetch(reinterpret_cast<const char*>(stream.scales + group * kLineWords / 4) + kScalesAhead);
        stream.codes += group * Codes::kLines * kLineWords, stream.scales += group / 4 * kLineWords;
        LOCKSTEP_PRAGMA(GCC unroll 1)
        for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
          add_group<kRows, kLevel>(codes, stream, column, group % 4, inputs, totals[member * kRows] + column);
        }
        streams[member].ahead = stream.ahead;
      }
    }
    for (int row = 0; row < members * kRows; ++row) {
      const uint32_t* of_rows = streams[row / kRows].scales + (panels_.scale_lines() - 1) * kLineWords;
      LOCKSTEP_UNROLL
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        store(totals[row] + column, load(totals[row] + column) * read_as<Floats>(of_rows + column));
      }
    }
  }

  template <int kRows, Level kLevel, class Codes>
  static LOCKSTEP_INLINE void add_group(const Codes& codes, Stream& stream, int column, int scale_byte, const ByteInputs* inputs,
                                        float* totals) {
    const uint32_t *lines = stream.codes + column, *scale_words = stream.scales + column;
    asm volatile("" : "+r"(inputs), "+r"(lines), "+r"(totals));  // or else what they hold is copied to the stack, outside the loops
    Integers sums[kRows][kVectors];
    LOCKSTEP_UNROLL
    for (int word = 0; word < kRotatedGroup / 4; ++word) {
      LOCKSTEP_UNROLL
      for (size_t byte = 0; word < Codes::kLines && byte < kVectors * sizeof(Bytes); byte += kLineBytes) {
        __builtin_prefetch(stream.ahead, 0, static_cast<int>(kLevel));
        stream.ahead += stream.stride;
      }
      Bytes weights[kVectors];
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = codes.read(lines + v * kLanes, word);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Bytes factors = (Bytes)(inputs[row].words[word] + Words{});
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = add_byte_products(weights[v], factors, word ? sums[row][v] : inputs[row].first_sum + Integers{});
        }
      }
    }
    Integers scales[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = (Integers)(read_as<Words>(scale_words + v * kLanes) << (24 - 8 * scale_byte)) >> 24;
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const total = totals + row * kPanelColumns + v * kLanes;
        store(total, fma(scaled_byte_sums(sums[row][v], scales[v]), splat(inputs[row].scale), load(total)));
      }
    }
  }

  const QuantisedPanels panels_;
  const RowParts tiles_;
  ByteInputs* const inputs_;  // each tile as [groups][height]
};

inline void rotated_linear(ThreadPool& pool, Input in, QuantisedPanels panels, Epilogue epilogue, Output out) {
  const RotatedMatmul matmul(panels, in.count);
  panels.encoding == Encoding::w8a8 ? matmul.run<EightBitCodes>(pool, in, epilogue, out) : matmul.run<FourBitCodes>(pool, in, epilogue, out);
}
