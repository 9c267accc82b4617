// Adds each row's adapter to a matmul's sums, and then finishes them. Rows that share an adapter go
// together, so that it is read from memory once.

constexpr int kLoRATileRows = 8, kRanksAtOnce = LoRA::kRanksAtOnce;

// Rows that have one copy of the factors.
struct LoRATile { int64_t copy; const int32_t* rows; int64_t count; };

// low[j] = x . a[j], for the next few ranks. The first row to read them fetches the few after them.
template <bool kFetches>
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
    for (int j = 0; kFetches && j < kRanksAtOnce; ++j) __builtin_prefetch(a + kRanksAtOnce * (depth + k) + j * kStrands, 0, 2);
    add_strands(k, [&](const float* row, int64_t at) { return load(row + at); });
  }
  if (k < depth) add_strands(k, [&](const float* row, int64_t at) { return load_up_to(row + at, depth - at, 0); });
  typedef float Quarter __attribute__((vector_size(16)));
  LOCKSTEP_UNROLL
  for (int j = 0; j < kRanksAtOnce; ++j) {  // as `fold_strands` does
    const auto quarters = read_as<std::array<Quarter, 4>>(sums[j]);
    const Quarter four = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
    low[j] = (four[0] + four[2]) + (four[1] + four[3]);
  }
}

// One part's outputs from `first` to `end`, and where their sums lie in a row of panels.
struct LoRAColumns {
  int64_t first, end, offset;
  bool is_gated;

  // Calls `visit(output, place, room)` for each register's width of them.
  template <class Visit>
  LOCKSTEP_INLINE void for_each(const Visit& visit) const {
    const int64_t doubled = is_gated ? -kHalfPanel : 0;
    int64_t at = first;
    for (; at + kLanes <= end; at += kLanes) visit(at, offset + at + (at & doubled), kLanes);
    if (at < end) visit(at, offset + at + (at & doubled), end - at);
  }
};

// sums += low[j] * b[j] for each row, and for the next few ranks in order. `ahead` is to be fetched.
template <int kRows>
__attribute__((noinline)) void expand(const float* const* lows, int64_t j, const float* b, const float* ahead, int64_t stride,
                                      LoRAColumns columns, float* const* rows) {
  Floats factors[kRows][kRanksAtOnce];
  float* sums[kRows];
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    sums[row] = rows[row];
    LOCKSTEP_UNROLL
    for (int rank = 0; rank < kRanksAtOnce; ++rank) factors[row][rank] = splat(lows[row][j + rank]);
  }
  columns.for_each([&](int64_t at, int64_t place, int64_t room) __attribute__((always_inline)) {
    Floats weights[kRanksAtOnce];
    LOCKSTEP_UNROLL
    for (int rank = 0; rank < kRanksAtOnce; ++rank) weights[rank] = load_up_to(b + rank * stride + at, room, 0);
    if (ahead && at % kStrands == 0) {
      LOCKSTEP_UNROLL
      for (int rank = 0; rank < kRanksAtOnce; ++rank) __builtin_prefetch(ahead + rank * stride + at, 0, 2);
    }
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Floats total = load_up_to(sums[row] + place, room, 0);
      LOCKSTEP_UNROLL
      for (int rank = 0; rank < kRanksAtOnce; ++rank) total = fma(factors[row][rank], weights[rank], total);
      store_up_to(sums[row] + place, room, total);
    }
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
    for (int64_t j = 0, rank = lora.rank(tile.copy, part); j < rank; j += kRanksAtOnce) {
      const float* const a = lora.a + ((tile.copy * lora.parts + part) * lora.most_rank + j) * in.width;
      for (int64_t i = 0; i < tile.count; ++i) {
        const float* const x = in[in.count == out.count ? tile.rows[i] : tile.rows[i] / lora.choices.width];
        (i == 0 && j + kRanksAtOnce < rank ? shrink<true> : shrink<false>)(x, a, in.width, low(tile.rows[i], part) + j);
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
      const float* const b = lora.b + tile.copy * lora.most_rank * outputs + edge;
      for (int64_t i = 0; i < tile.count; i += 2) {
        const int32_t first = tile.rows[i], second = tile.rows[std::min(i + 1, tile.count - 1)];
        const float* const own_lows[] = {low(first, part), low(second, part)};
        float* const rows[] = {sums[first], sums[second]};
        for (int64_t j = 0; j < rank; j += kRanksAtOnce) {
          const float* const ahead = i == 0 && j + kRanksAtOnce < rank ? b + (j + kRanksAtOnce) * outputs : nullptr;
          (first == second ? expand<1> : expand<2>)(own_lows, j, b + j * outputs, ahead, outputs, columns, rows);
        }
      }
      const float* const scales = lora.scales + tile.copy * outputs + edge;
      for (int64_t i = 0; i < tile.count; ++i) {
        float* const row = sums[tile.rows[i]];
        columns.for_each([&](int64_t at, int64_t place, int64_t room) __attribute__((always_inline)) {
          store_up_to(row + place, room, load_up_to(row + place, room, 0) * load_up_to(scales + at, room, 0));
        });
      }
    }
    // Rows that are evenly spaced, as a prompt's are and any two, finish together.
    const int64_t expert = lora.expert_of(*tile.rows);  // another rank's has zeros, and gets no bias
    const Epilogue own = expert < lora.experts ? epilogue.of_expert(expert, out.width) : Epilogue{epilogue.mode, epilogue.activation};
    for (int64_t i = 0, count; i < tile.count; i += count) {
      const int32_t* const rows = tile.rows + i;
      const int64_t apart = i + 1 < tile.count ? rows[1] - rows[0] : 0;
      for (count = 1; i + count < tile.count && rows[count] == rows[0] + count * apart;) ++count;
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        finish(sums[*rows] + panel * kPanelColumns, apart * sums.stride, own, panel, {out[*rows], count, out.width, apart * out.stride});
      }
    }
  });
}
