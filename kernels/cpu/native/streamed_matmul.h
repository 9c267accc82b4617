// The matmul for few rows, or on Zen for any number. Weights go straight from memory into the sums,
// and are widened afresh for each tile of rows.

constexpr int kStreamedRows = std::max(1, (kAccumulators - 4) * kLanes / kPanelColumns);  // in a tile
constexpr int kMostBandTiles = 13;  // their inputs stay in L2 while the weights pass

template <Core kCore, class Register>
LOCKSTEP_INLINE Floats add_streamed(const float& input, Register weights, Floats sums) {
  if constexpr (kCore == Core::zen) {
    return add_product_from(input, weights, sums);
  } else {
    return add_product(splat(input, weights), weights, sums);
  }
}

// `in` has an input for each of the reader's steps.
template <class Reader, Core kCore, int kRows>
void multiply_streamed(Input in, const Panels& panels, Bundle bundle, Epilogue epilogue, Output out) {
  constexpr int kMembers = members_for(kCore, kRows), kPairs = kHalfPanel / kLanes;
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
            const float& input = inputs[row][k + step];
            const int sum = member * kRows + row;
            low[sum][pair] = add_streamed<kCore>(input, weights[step].low(), low[sum][pair]);
            high[sum][pair] = add_streamed<kCore>(input, weights[step].high(), high[sum][pair]);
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

template <class Reader, Core kCore>
void streamed_matmul(ThreadPool& pool, Input in, const Panels& panels, Epilogue epilogue, Output out) {
  const RowParts tiles(in.count, kStreamedRows), bands(tiles.count, kMostBandTiles);
  for_each_bundle(pool, bands.count, panels.count, members_for(kCore, in.count), [&](int64_t band, Bundle bundle) {
    for (int64_t tile = bands.start(band); tile < bands.start(band + 1); ++tile) {
      const int64_t first = tiles.start(tile), height = tiles.height(tile);
      with_count<kStreamedRows>(height, [&](auto rows) {
        multiply_streamed<Reader, kCore, rows()>(in.part(first, height), panels, bundle, epilogue, out.part(first, height));
      });
    }
  });
}
