// The matrix product. Every output is one chain of fused multiply-adds over the inputs, first to
// last, so rows, tiles and threads decide only when it is computed.

constexpr int kTileRows = kAccumulators / 2;
constexpr int64_t kBandBytes = 384 << 10;  // of inputs; they stay in L2 while the weights pass
constexpr int64_t kStreamAheadBytes = 6144;  // shared among a bundle's panels

// A core draws more from memory through several streams than through one. So few rows, which leave
// registers to spare, meet a bundle of panels at once. A tile this low is always a product's only one.
constexpr int bundle_for(int64_t rows) {
  return std::clamp<int64_t>((kAccumulators - 1) / (rows * kPanelColumns / kLanes), 1, 6);
}

// Some rows against one bundle. It is the `turn`th of `turns` tiles that meet that bundle in a row.
struct Tile {
  int64_t first_row, turn, turns;
  int64_t first_panel, panel_step, panel_count;

  bool has(int member) const { return first_panel + member * panel_step < panel_count; }
  // A bundle that runs out of panels repeats its first, and the sums are dropped.
  int64_t panel(int member) const { return first_panel + has(member) * member * panel_step; }
};

// The weights of two consecutive inputs, or those inputs themselves.
struct Twins { BFloat16 later, earlier; };

// One register of weights from each half of a panel.
template <class Register>
struct WeightPair { Register low, high; };

template <class Weight>
inline WeightPair<Floats> load_pair(const Weight* line, int column) {
  return {load(line + column), load(line + kHalfPanel + column)};
}

inline WeightPair<Floats> load_pair(const BFloat16* line, int column) {
  const Words words = read_as<Words>(line + 2 * column);
  return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
}

inline WeightPair<Integers> load_pair(const Twins* line, int column) {
  return {read_as<Integers>(line + column), read_as<Integers>(line + kHalfPanel + column)};
}

inline Floats splat(float input, Floats) { return splat(input); }
inline Integers splat(const float& twins, Integers) { return read_as<int32_t>(&twins) + Integers{}; }

// Weights to fetch from memory while others are being multiplied.
struct Lookahead {
  const char* next;
  int64_t stride;

  template <int kLineBytes>
  LOCKSTEP_INLINE void fetch(int64_t line) const {
    LOCKSTEP_UNROLL
    for (int byte = 0; byte < kLineBytes; byte += 64) __builtin_prefetch(next + line * stride + byte, 0, 2);
  }
};

// A lone tile is bound by memory and reads just ahead of itself. Several are bound by arithmetic,
// and each fetches its part of the next panel.
template <class Weight>
Lookahead look_ahead(const Weight* panel, int64_t lines, Tile tile, int bundle) {
  constexpr int64_t kLineBytes = kPanelColumns * sizeof(Weight);
  const char* start = reinterpret_cast<const char*>(panel);
  if (bundle > 1 || tile.turns == 1) return {start + kStreamAheadBytes / bundle, kLineBytes};
  const int64_t stride = ceil_div(kLineBytes, tile.turns);
  return {start + lines * (kLineBytes + tile.turn * stride), stride};
}

// inputs: [depth][kRows]; sums: [bundle][kRows]. Many rows take several passes over their panel.
template <int kRows, class Weight>
void multiply_tile(const float* inputs, const Weight* weights, int64_t depth, Tile tile, float (*sums)[kPanelColumns]) {
  constexpr int kBundle = bundle_for(kRows), kPairsInPanel = kHalfPanel / kLanes;
  constexpr int kPairs = 2 * kRows * kPairsInPanel < kAccumulators ? kPairsInPanel : 1;
  const Weight* panels[kBundle];
  Lookahead ahead[kBundle];
  LOCKSTEP_UNROLL
  for (int member = 0; member < kBundle; ++member) {
    panels[member] = weights + tile.panel(member) * depth * kPanelColumns;
    ahead[member] = look_ahead(panels[member], depth, tile, kBundle);
  }
  for (int column = 0; column < kHalfPanel; column += kPairs * kLanes) {
    Floats low[kBundle * kRows][kPairs] = {}, high[kBundle * kRows][kPairs] = {};
    for (int64_t k = 0; k < depth; ++k) {
      LOCKSTEP_UNROLL
      for (int member = 0; member < kBundle; ++member) {
        ahead[member].template fetch<kPanelColumns * sizeof(Weight)>(k);
        LOCKSTEP_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          const auto line = load_pair(panels[member] + k * kPanelColumns, column + pair * kLanes);
          LOCKSTEP_UNROLL
          for (int row = 0; row < kRows; ++row) {
            const auto input = splat(inputs[k * kRows + row], line.low);
            const int sum = member * kRows + row;
            low[sum][pair] = fma(input, line.low, low[sum][pair]);
            high[sum][pair] = fma(input, line.high, high[sum][pair]);
          }
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int sum = 0; sum < kBundle * kRows; ++sum) {
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        store(sums[sum] + column + pair * kLanes, low[sum][pair]);
        store(sums[sum] + kHalfPanel + column + pair * kLanes, high[sum][pair]);
      }
    }
  }
}

// A gated panel holds sixteen gate columns and then their sixteen up columns.
inline void finish_row(const float* sums, Epilogue epilogue, int64_t panel, float* out, int64_t width) {
  const int columns = epilogue.mode == Mode::gate ? kHalfPanel : kPanelColumns;
  for (int column = 0; column < columns; column += kLanes) {
    const int64_t target = panel * columns + column;
    Floats values = load(sums + column);
    if (epilogue.bias) values += load_up_to(epilogue.bias + target, width - target, 0);
    values = activate(epilogue.activation, values);
    if (epilogue.mode == Mode::add) values += load_up_to(out + target, width - target, 0);
    if (epilogue.mode == Mode::gate) values *= load(sums + kHalfPanel + column);
    store_up_to(out + target, width - target, values);
  }
}

// Rows are cut into tiles of nearly equal height: 16 rows run as 8 and 8, not 12 and 4.
struct RowTiles {
  int64_t rows, count;

  explicit RowTiles(int64_t rows) : rows(rows), count(ceil_div(rows, kTileRows)) {}
  int64_t start(int64_t tile) const { return rows * tile / count; }
  int64_t height(int64_t tile) const { return start(tile + 1) - start(tile); }
};

// Rounds rows to bfloat16, into `room`. Twins take the place of one float.
inline Input round_inputs(ThreadPool& pool, Input in, Inputs form, float* room) {
  const int64_t width = form == Inputs::paired ? in.width / 2 : in.width;
  const auto rounded = [](float value) {
    BFloat16 narrowed;
    narrow(value, narrowed);
    return zero_if_tiny(narrowed);
  };
  for_each_row(pool, in.count, in.width, [&](int64_t row) {
    const float* __restrict source = in[row];
    float* __restrict target = room + row * width;
    if (form == Inputs::rounded) {
      for (int64_t k = 0; k < width; ++k) target[k] = widen(rounded(source[k]));
      return;
    }
    for (int64_t k = 0; k < width; ++k) {
      const uint32_t twins = uint32_t{rounded(source[2 * k]).bits} << 16 | rounded(source[2 * k + 1]).bits;
      target[k] = read_as<float>(&twins);
    }
  });
  return {room, in.count, width, width};
}

// Returns each tile as [depth][height], so that the inner loop reads one sequential stream.
inline const float* interleave(ThreadPool& pool, Input in, RowTiles tiles, float* interleaved) {
  if (in.count == 1) return in[0];
  pool.for_each(tiles.count, [&](int64_t tile) {
    float* target = interleaved + tiles.start(tile) * in.width;
    with_count<kTileRows>(tiles.height(tile), [&](auto height) {
      constexpr int kHeight = height();
      const float* sources[kHeight];
      for (int row = 0; row < kHeight; ++row) sources[row] = in[tiles.start(tile) + row];
      for (int64_t k = 0; k < in.width; ++k) {
        LOCKSTEP_UNROLL
        for (int row = 0; row < kHeight; ++row) target[k * kHeight + row] = sources[row][k];
      }
    });
  });
  return interleaved;
}

// Calls `multiply(height, tile, sums)` for every tile, and finishes the sums that it leaves.
template <class Multiply>
void for_each_tile(ThreadPool& pool, RowTiles tiles, int64_t row_floats, int64_t panels, Epilogue epilogue,
                   Output out, const Multiply& multiply) {
  const int64_t tiles_in_band = std::max<int64_t>(4, kBandBytes / (4 * kTileRows * (row_floats + 1)));
  const int64_t bands = ceil_div(tiles.count, tiles_in_band);
  // A bundle's panels lie `steps` apart, so that the next task goes on where each stream stopped.
  const int bundle = bundle_for(tiles.rows);
  const int64_t steps = std::min(panels, ceil_div(panels, bundle * pool.size()) * pool.size());
  pool.for_each(bands * steps, [&](int64_t task) {
    const int64_t band = task / steps;
    const int64_t first = tiles.count * band / bands, last = tiles.count * (band + 1) / bands;
    for (int64_t number = first; number < last; ++number) {
      const Tile tile{tiles.start(number), number - first, last - first, task % steps, steps, panels};
      const int64_t height = tiles.height(number);
      alignas(64) float sums[kTileRows][kPanelColumns];
      with_count<kTileRows>(height, [&](auto rows) { multiply(rows, tile, sums); });
      for (int member = 0; member < bundle && tile.has(member); ++member) {
        for (int row = 0; row < height; ++row) {
          finish_row(sums[member * height + row], epilogue, tile.panel(member), out[tile.first_row + row], out.width);
        }
      }
    }
  });
}

void linear(ThreadPool& pool, Input in, Panels panels, Epilogue epilogue, Output out) {
  if (in.count == 0) return;
  const RowTiles tiles(in.count);
  const int64_t size = in.count * in.width;
  float* const room = scratch_floats(2 * size);
  if (panels.inputs != Inputs::whole) in = round_inputs(pool, in, panels.inputs, room + size);
  const float* inputs = interleave(pool, in, tiles, room);
  const auto multiply = [&, depth = in.width](auto weight) {
    for_each_tile(pool, tiles, depth, panels.count, epilogue, out, [&](auto rows, Tile tile, auto sums) {
      const auto* weights = static_cast<const decltype(weight)*>(panels.data);
      multiply_tile<rows()>(inputs + tile.first_row * depth, weights, depth, tile, sums);
    });
  };
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16
  if (panels.inputs == Inputs::paired) return multiply(Twins{});
#endif
  with_element(panels.element, multiply);
}
