// The matmul for a middling number of rows, where registers are too few to hold their sums for a whole
// panel. Each tile passes over the panel in strips, and widens its weights afresh.

constexpr int kStrips = kHalfPanel / kLanes;
constexpr int kStripRows = (kAccumulators - 2) / 2;  // in a tile; the other registers widen weights

// sums: [kRows][kPanelColumns], from the strip's first column. It fetches `stride` more bytes at each step.
template <class Reader, int kRows>
__attribute__((noinline)) void multiply_strip(Input in, Reader reader, Lookahead ahead, float* sums) {
  const float* inputs[kRows];
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) inputs[row] = in[row];
  Floats low[kRows] = {}, high[kRows] = {};
  for (int64_t k = 0; k < in.width; k += Reader::kSteps, ahead.next += ahead.stride) {
    __builtin_prefetch(ahead.next, 0, 2);
    WeightPair<typename Reader::Weight> weights[Reader::kSteps];
    reader.read(k, weights);
    LOCKSTEP_UNROLL
    for (int step = 0; step < Reader::kSteps; ++step) {
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto input = splat(inputs[row][k + step], weights[step].low());
        low[row] = add_product(input, weights[step].low(), low[row]);
        high[row] = add_product(input, weights[step].high(), high[row]);
      }
    }
  }
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) store(sums + row * kPanelColumns, low[row]), store(sums + row * kPanelColumns + kHalfPanel, high[row]);
}

template <class Reader>
void strip_matmul(ThreadPool& pool, Input in, const Panels& panels, Epilogue epilogue, Output out) {
  const RowParts tiles(in.count, kStripRows);
  for_each_bundle(pool, 1, panels.count, 1, [&](int64_t, Bundle bundle) {
    // The next panel is fetched evenly, over all the passes.
    Lookahead ahead{Reader(panels, bundle.first, 0).address(in.width), ceil_div(Reader::kSteps * Reader::kStepBytes, tiles.count * kStrips)};
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const int64_t first = tiles.start(tile), height = tiles.height(tile);
      alignas(64) float sums[kStripRows * kPanelColumns];
      for (int column = 0; column < kHalfPanel; column += kLanes, ahead.next += in.width / Reader::kSteps * ahead.stride) {
        with_count<kStripRows>(height, [&](auto rows) {
          multiply_strip<Reader, rows()>(in.part(first, height), {panels, bundle.first, column}, ahead, sums + column);
        });
      }
      finish(sums, kPanelColumns, epilogue, bundle.first, out.part(first, height));
    }
  });
}
