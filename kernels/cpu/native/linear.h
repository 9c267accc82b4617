// The matrix product. Every output is one chain of fused multiply-adds over the inputs, first to
// last, so rows, tiles and threads decide only when it is computed.

constexpr int kTileRows = kAccumulators / 2;
constexpr int64_t kBandBytes = 384 << 10;  // of inputs; they stay in L2 while the weights pass
constexpr int64_t kStreamAheadBytes = 4096;

// One register of weights from each half of a panel.
struct WeightPair { Floats low, high; };

template <class Weight>
inline WeightPair load_pair(const Weight* line, int column) {
  return {load(line + column), load(line + kHalfPanel + column)};
}

inline WeightPair load_pair(const BFloat16* line, int column) {
  const Words words = read_as<Words>(line + 2 * column);
  return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
}

// Weights to fetch from memory while others are being multiplied.
struct Lookahead {
  const char* next;
  int64_t stride;
};

// inputs: [depth][kRows]. Few rows leave registers for the whole panel; more take several passes.
template <int kRows, class Weight>
void multiply_tile(const float* inputs, const Weight* panel, int64_t depth, Lookahead ahead,
                   float (*sums)[kPanelColumns]) {
  constexpr int kPairsInPanel = kHalfPanel / kLanes;
  constexpr int kPairs = 2 * kRows * kPairsInPanel < kAccumulators ? kPairsInPanel : 1;
  for (int column = 0; column < kHalfPanel; column += kPairs * kLanes) {
    Floats low[kRows][kPairs] = {}, high[kRows][kPairs] = {};
    for (int64_t k = 0; k < depth; ++k) {
      __builtin_prefetch(ahead.next + k * ahead.stride, 0, 2);
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const WeightPair weights = load_pair(panel + k * kPanelColumns, column + pair * kLanes);
        LOCKSTEP_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats input = splat(inputs[k * kRows + row]);
          low[row][pair] = fma(input, weights.low, low[row][pair]);
          high[row][pair] = fma(input, weights.high, high[row][pair]);
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        store(sums[row] + column + pair * kLanes, low[row][pair]);
        store(sums[row] + kHalfPanel + column + pair * kLanes, high[row][pair]);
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

// Returns each tile as [depth][height], so that the inner loop reads one sequential stream.
inline const float* interleave(ThreadPool& pool, Input in, RowTiles tiles) {
  if (in.count == 1) return in[0];
  float* const interleaved = scratch_floats(in.count * in.width);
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

// Some rows against one panel. It is the `turn`th of `turns` tiles that meet that panel in a row.
struct Tile { int64_t panel, first_row, turn, turns; };

// A lone tile is bound by memory and reads just ahead of itself. Several are bound by arithmetic,
// and each fetches its part of the next panel.
template <class Weight>
Lookahead look_ahead(const Weight* panel, int64_t lines, Tile tile) {
  constexpr int64_t kLineBytes = kPanelColumns * sizeof(Weight);
  const char* start = reinterpret_cast<const char*>(panel);
  if (tile.turns == 1) return {start + kStreamAheadBytes, kLineBytes};
  const int64_t stride = ceil_div(kLineBytes, tile.turns);
  return {start + lines * (kLineBytes + tile.turn * stride), stride};
}

// Calls `multiply(height, tile, sums)` for every tile, and finishes the sums that it leaves.
template <class Multiply>
void for_each_tile(ThreadPool& pool, RowTiles tiles, int64_t row_floats, int64_t panels, Epilogue epilogue,
                   Output out, const Multiply& multiply) {
  const int64_t tiles_in_band = std::max<int64_t>(4, kBandBytes / (4 * kTileRows * (row_floats + 1)));
  const int64_t bands = ceil_div(tiles.count, tiles_in_band);
  pool.for_each(bands * panels, [&](int64_t task) {
    const int64_t band = task / panels, panel = task % panels;
    const int64_t first = tiles.count * band / bands, last = tiles.count * (band + 1) / bands;
    for (int64_t tile = first; tile < last; ++tile) {
      const int64_t start = tiles.start(tile), height = tiles.height(tile);
      alignas(64) float sums[kTileRows][kPanelColumns];
      with_count<kTileRows>(height, [&](auto rows) {
        multiply(rows, Tile{panel, start, tile - first, last - first}, sums);
      });
      for (int row = 0; row < height; ++row) finish_row(sums[row], epilogue, panel, out[start + row], out.width);
    }
  });
}

void linear(ThreadPool& pool, Input in, Panels panels, Epilogue epilogue, Output out) {
  if (in.count == 0) return;
  const int64_t depth = panels.depth;
  const RowTiles tiles(in.count);
  const float* inputs = interleave(pool, in, tiles);
  with_element(panels.element, [&](auto weight) {
    for_each_tile(pool, tiles, depth, panels.count, epilogue, out, [&](auto rows, Tile tile, auto sums) {
      const auto* weights = static_cast<const decltype(weight)*>(panels.data) + tile.panel * depth * kPanelColumns;
      multiply_tile<rows()>(inputs + tile.first_row * depth, weights, depth, look_ahead(weights, depth, tile), sums);
    });
  });
}
