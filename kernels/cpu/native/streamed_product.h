// The product for few rows. Weights go straight from memory into the sums, and are widened afresh
// for each tile of rows.

constexpr int kStreamedRows = std::max(1, (kAccumulators - 4) * kLanes / kPanelColumns);  // in a tile

// `in` has an input for each of the reader's steps.
template <class Reader, int kRows, int kMembers>
void multiply_streamed(Input in, const Panels& panels, Bundle bundle, Epilogue epilogue, Output out) {
  constexpr int kPairs = kHalfPanel / kLanes;
  const float* inputs[kRows];
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) inputs[row] = in[row];
  Reader readers[kMembers][kPairs];
  LOCKSTEP_UNROLL
  for (int member = 0; member < kMembers; ++member) {
    LOCKSTEP_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) readers[member][pair] = {panels, bundle.panel(member), pair * kLanes};
  }

  Floats low[kMembers * kRows][kPairs] = {}, high[kMembers * kRows][kPairs] = {};
  for (int64_t k = 0; k < in.width; k += Reader::kSteps) {
    LOCKSTEP_UNROLL
    for (int member = 0; member < kMembers; ++member) {
      const Lookahead ahead{readers[member][0].address(0) + Lookahead::kBytes / kMembers, Reader::kStepBytes};
      ahead.fetch<Reader::kSteps * Reader::kStepBytes>(k);
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        WeightPair<typename Reader::Weight> weights[Reader::kSteps];
        readers[member][pair].read(k, weights);
        LOCKSTEP_UNROLL
        for (int step = 0; step < Reader::kSteps; ++step) {
          LOCKSTEP_UNROLL
          for (int row = 0; row < kRows; ++row) {
            const auto input = splat(inputs[row][k + step], weights[step].low);
            const int sum = member * kRows + row;
            low[sum][pair] = add_product(input, weights[step].low, low[sum][pair]);
            high[sum][pair] = add_product(input, weights[step].high, high[sum][pair]);
          }
        }
      }
    }
  }

  alignas(64) float sums[kMembers * kRows][kPanelColumns];
  LOCKSTEP_UNROLL
  for (int sum = 0; sum < kMembers * kRows; ++sum) {
    LOCKSTEP_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      store(sums[sum] + pair * kLanes, low[sum][pair]);
      store(sums[sum] + kHalfPanel + pair * kLanes, high[sum][pair]);
    }
  }
  for (int member = 0; member < kMembers && bundle.has(member); ++member) {
    finish(sums[member * kRows], kPanelColumns, epilogue, bundle.panel(member), out);
  }
}

template <class Reader>
void streamed_product(ThreadPool& pool, Input in, const Panels& panels, Epilogue epilogue, Output out) {
  const RowParts tiles(in.count, kStreamedRows);
  for_each_bundle(pool, 1, panels.count, bundle_for(in.count), [&](int64_t, Bundle bundle) {
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const int64_t first = tiles.start(tile), height = tiles.height(tile);
      with_count<kStreamedRows>(height, [&](auto rows) {
        const auto multiply =
            tiles.count == 1 ? multiply_streamed<Reader, rows(), bundle_for(rows())> : multiply_streamed<Reader, rows(), 1>;
        multiply(in.part(first, height), panels, bundle, epilogue, out.part(first, height));
      });
    }
  });
}
