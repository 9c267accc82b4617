// The matmul with quantised weights. Each output adds its groups from first to last, and each
// group is summed on its own and then scaled.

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
  static constexpr int kRunLines = Codes::kRunInputs / Codes::kInputsInWord;
  static constexpr int kRunFactors = kRunLines * Codes::kSteps;
  static constexpr int kTileRows = kAccumulators / 2;
  static constexpr int64_t kBandBytes = 384 << 10;  // of factors; they stay in L2 while the weights pass

 public:
  QuantisedMatmul(QuantisedPanels panels, int64_t rows)
      : panels_(panels), tiles_(rows, kTileRows), group_runs_(panels.group_size / Codes::kRunInputs),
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
    const int64_t lines = runs_ * kRunLines, scale_lines = panels_.scale_lines();
    const Word* codes[kBundle];
    const uint32_t* scales[kBundle];
    Lookahead codes_ahead[kBundle], scales_ahead[kBundle];
    LOCKSTEP_UNROLL
    for (int member = 0; member < kBundle; ++member) {
      codes[member] = static_cast<const Word*>(panels_.codes) + tile.bundle.panel(member) * lines * kPanelColumns;
      scales[member] = panels_.scales + tile.bundle.panel(member) * scale_lines * kPanelColumns;
      codes_ahead[member] = tile.look_ahead<kBundle>(codes[member], lines);
      scales_ahead[member] = tile.look_ahead<kBundle>(scales[member], scale_lines);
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
          scales_ahead[member].template fetch<kPanelColumns * sizeof(uint32_t)>(group / Codes::kGroupsInWord);
          add_group(sums[member], scales[member] + column, group, scale_lines, input_groups + 2 * group * kRows,
                    totals[member * kRows] + column);
        }
      }
    }
  }

  template <int kRows, int kVectors>
  static LOCKSTEP_INLINE void add_group(const Sums (&sums)[kRows][kVectors], const uint32_t* scales, int64_t group,
                                        int64_t scale_lines, const float* input_groups, float* totals) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words words = Codes::scales_of(scales + v * kLanes, group, scale_lines);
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
  if (panels.is_rotated()) return rotated_linear(pool, in, panels, epilogue, out);
  with_codes(panels.encoding, [&](auto codes) {
    QuantisedMatmul<decltype(codes)>(panels, in.count).run(pool, in, epilogue, out);
  });
}
