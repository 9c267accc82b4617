// Adds each row's adapter to a matmul's sums, and then finishes them. Rows that share an adapter go
// together, so that it is read from memory once.

constexpr int kLoRATileRows = 16, kRanksAtOnce = LoRA::kRanksAtOnce;

// Rows that have one copy of the factors.
struct LoRATile { int64_t copy; const int32_t* rows; int64_t count; };

// low[j] = x . a[j], for the next few ranks. Meanwhile the few after them are fetched.
inline void shrink(const float* x, const float* a, int64_t depth, float* low) {
  constexpr int kVectors = kStrands / kLanes;
  Floats sums[kRanksAtOnce][kVectors] = {};
  const auto add_strands = [&](int64_t k, const auto& read) __attribute__((always_inline)) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats inputs = read(x, k + v * kLanes);
      LOCKSTEP_UNROLL
      for (int j = 0; j < kRanksAtOnce; ++j) sums[j][v] = fma(inputs, read(a + j * depth, k + v * kLanes), sums[j][v]);
    }
  };
  int64_t k = 0;
  for (; k + kStrands <= depth; k += kStrands) {
    LOCKSTEP_UNROLL
    for (int j = 0; j < kRanksAtOnce; ++j) __builtin_prefetch(a + kRanksAtOnce * (depth + k) + j * kStrands, 0, 2);
    add_strands(k, [](const float* row, int64_t at) { return load(row + at); });
  }
  if (k < depth) add_strands(k, [&](const float* row, int64_t at) { return load_up_to(row + at, depth - at, 0); });
  for (int j = 0; j < kRanksAtOnce; ++j) {
    float strands[kStrands];
    std::memcpy(strands, sums[j], sizeof strands);
    low[j] = fold_strands(strands);
  }
}

// One part's outputs from `first` to `end`, and where their sums lie in a row of panels.
struct LoRAColumns {
  int64_t first, end, offset;
  bool is_gated;

  // `visit(output, sums, room)` gives the new sums.
  template <class Visit>
  LOCKSTEP_INLINE void change(float* row, const Visit& visit) const {
    const auto place = [&](int64_t output) { return row + offset + output + (is_gated ? output & -kHalfPanel : 0); };
    int64_t at = first;
    for (; at + kLanes <= end; at += kLanes) store(place(at), visit(at, load(place(at)), kLanes));
    if (at < end) store_up_to(place(at), end - at, visit(at, load_up_to(place(at), end - at, 0), end - at));
  }
};

// sums += low[j] * b[j], for the next few ranks, in order.
inline void expand(const float* low, const float* b, int64_t stride, LoRAColumns columns, float* sums) {
  Floats factors[kRanksAtOnce];
  LOCKSTEP_UNROLL
  for (int j = 0; j < kRanksAtOnce; ++j) factors[j] = splat(low[j]);
  columns.change(sums, [&](int64_t at, Floats total, int64_t room) __attribute__((always_inline)) {
    LOCKSTEP_UNROLL
    for (int j = 0; j < kRanksAtOnce; ++j) {
      __builtin_prefetch(b + (j + kRanksAtOnce) * stride + at, 0, 2);
      total = fma(factors[j], load_up_to(b + j * stride + at, room, 0), total);
    }
    return total;
  });
}

// sums: [rows][panels * 32], as the matmul left them. `in` has a row for each of those, or for each token.
void add_lora(ThreadPool& pool, Input in, LoRA lora, Output sums, Epilogue epilogue, Output out) {
  std::vector<int32_t> order(out.count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return lora.copy_of(a) < lora.copy_of(b); });
  std::vector<LoRATile> tiles;
  for (const int32_t& row : order) {
    const int64_t copy = lora.copy_of(row);
    if (tiles.empty() || tiles.back().copy != copy || tiles.back().count == kLoRATileRows) tiles.push_back({copy, &row, 0});
    ++tiles.back().count;
  }

  float* const lows = scratch_floats(out.count * lora.parts * lora.most_rank);
  const auto low = [&](int64_t row, int64_t part) { return lows + (row * lora.parts + part) * lora.most_rank; };
  pool.for_each(tiles.size() * lora.parts, [&](int64_t task) {
    const LoRATile tile = tiles[task / lora.parts];
    const int64_t part = task % lora.parts;
    for (int64_t j = 0; j < lora.rank(tile.copy, part); j += kRanksAtOnce) {
      const float* const a = lora.a + ((tile.copy * lora.parts + part) * lora.most_rank + j) * in.width;
      for (int64_t i = 0; i < tile.count; ++i) {
        shrink(in[tile.rows[i] * in.count / out.count], a, in.width, low(tile.rows[i], part) + j);
      }
    }
  });

  const bool is_gated = epilogue.mode == Mode::gate;
  const int64_t panels = sums.width / kPanelColumns, outputs = lora.edges[lora.parts];
  const int64_t runs = std::min(panels, ceil_div(2 * pool.size(), tiles.size()));
  pool.for_each(tiles.size() * runs, [&](int64_t task) {
    const LoRATile tile = tiles[task / runs];
    const int64_t first_panel = panels * (task % runs) / runs, end_panel = panels * (task % runs + 1) / runs;
    for (int64_t part = 0; part < lora.parts; ++part) {
      const int64_t rank = lora.rank(tile.copy, part), edge = lora.edges[part], before = is_gated ? 0 : edge;
      if (rank == 0) continue;
      const LoRAColumns columns{std::max<int64_t>(0, first_panel * epilogue.panel_outputs() - before),
                                std::min(lora.edges[part + 1] - edge, end_panel * epilogue.panel_outputs() - before),
                                is_gated ? part * kHalfPanel : edge, is_gated};
      for (int64_t j = 0; j < rank; j += kRanksAtOnce) {
        const float* const b = lora.b + (tile.copy * lora.most_rank + j) * outputs + edge;
        for (int64_t i = 0; i < tile.count; ++i) expand(low(tile.rows[i], part) + j, b, outputs, columns, sums[tile.rows[i]]);
      }
      const float* const scales = lora.scales + tile.copy * outputs + edge;
      for (int64_t i = 0; i < tile.count; ++i) {
        columns.change(sums[tile.rows[i]], [&](int64_t at, Floats total, int64_t room) { return total * load_up_to(scales + at, room, 0); });
      }
    }
    const Epilogue own = epilogue.of_expert(lora.expert_of(*tile.rows), out.width);
    for (int64_t i = 0; i < tile.count; ++i) {
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        finish(sums[tile.rows[i]] + panel * kPanelColumns, 0, own, panel, out.part(tile.rows[i], 1));
      }
    }
  });
}
