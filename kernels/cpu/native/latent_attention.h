// Causal attention over a latent cache, in which all heads read the same keys.
//
// Each lane is a query, so one layout of the cache serves as both keys and values, and the softmax
// needs no sum across lanes. Tiles of keys are placed as in attention.h, for the same reason.

constexpr int kMostLatentVectors = kAccumulators / 6;

// Some queries of one run, ordered by token and then by head.
struct LatentQueries {
  TokenRun run;
  int64_t first, count;
};

template <int kVectors>
class LatentTask {
  static constexpr int kQueries = kVectors * kLanes, kRows = 8 * kVectors <= kAccumulators ? 8 : 4;
  using Sums = Floats[kRows][kVectors];

 public:
  LatentTask(Heads heads, Batch batch, LatentCache cache, LatentQueries mine)
      : heads_(heads), cache_(cache), mine_(mine), width_(cache.latents.padded_size),
        depth_(width_ + cache.rope_keys.padded_size), first_position_(batch.positions[mine.run.first]),
        blocks_(batch.block_tables[batch.slots[mine.run.first]]),
        queries_(scratch_floats((depth_ + width_ + kKeyTile) * kQueries + kKeyTile * depth_)),
        blends_(queries_ + depth_ * kQueries), weights_(blends_ + width_ * kQueries), tile_(weights_ + kKeyTile * kQueries) {}

  void run(Input queries, Input rope_queries, Output out) {
    const int64_t rope_size = rope_queries.width / heads_.queries;
    std::fill(queries_, weights_, 0.0f);
    for (int query = 0; query < kQueries; ++query) peaks_[query] = -1e30f, totals_[query] = 0, positions_[query] = 0;
    for (int64_t query = 0; query < mine_.count; ++query) {
      const float *latent = head_of(queries, query, heads_.size), *rope = head_of(rope_queries, query, rope_size);
      for (int64_t i = 0; i < heads_.size; ++i) queries_[i * kQueries + query] = latent[i] * heads_.scale;
      for (int64_t i = 0; i < rope_size; ++i) queries_[(width_ + i) * kQueries + query] = rope[i] * heads_.scale;
      positions_[query] = position_of(query);
    }
    const int64_t end = position_of(mine_.count - 1) + 1;
    for (int64_t start = 0; start < end; start += kKeyTile) visit(start, std::min<int64_t>(kKeyTile, end - start));
    for (int64_t query = 0; query < mine_.count; ++query) {
      float* const target = head_of(out, query, heads_.size);
      for (int64_t i = 0; i < heads_.size; ++i) target[i] = blends_[i * kQueries + query] / totals_[query];
    }
  }

 private:
  int64_t position_of(int64_t query) const { return first_position_ + (mine_.first + query) / heads_.queries; }

  template <class T>
  T* head_of(Rows<T> rows, int64_t query, int64_t size) const {
    return rows[mine_.run.first + (mine_.first + query) / heads_.queries] + (mine_.first + query) % heads_.queries * size;
  }

  void visit(int64_t start, int64_t keys) {
    widen_keys(cache_.latents, start, keys, tile_);
    widen_keys(cache_.rope_keys, start, keys, tile_ + width_);
    for (int64_t key = 0; key < keys; key += kRows) {
      Sums sums = {};
      multiply(sums, tile_ + key * depth_, depth_, 1, depth_, queries_, weights_ + key * kQueries);
    }
    Floats decays[kVectors];
    for (int v = 0; v < kVectors; ++v) decays[v] = soften(v * kLanes, start, keys);
    for (int64_t i = 0; i < width_; i += kRows) {
      Sums sums;
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = load(blends_ + (i + row) * kQueries + v * kLanes) * decays[v];
      }
      multiply(sums, tile_ + i, 1, depth_, keys, weights_, blends_ + i * kQueries);
    }
  }

  void widen_keys(const Cache& part, int64_t start, int64_t keys, float* rows) const {
    with_element(part, [&](auto stored) {
      for (int64_t key = 0; key < keys; ++key) {
        auto* const plane = part.plane<decltype(stored)>(blocks_[(start + key) / kBlockTokens]);
        const auto* source = plane + key % kBlockTokens * part.padded_size;
        const float scale = sizeof stored == 1 ? part.scales(plane)[key % kBlockTokens] : 1;
        for (int64_t i = 0; i < part.padded_size; i += kLanes) store(rows + key * depth_ + i, load(source + i) * scale);
      }
    });
  }

  // out[row] = sums[row] + the sum over steps of factors[row * row_stride + step * step_stride] * lines[step]
  static LOCKSTEP_INLINE void multiply(Sums& sums, const float* factors, int64_t row_stride, int64_t step_stride,
                                       int64_t steps, const float* lines, float* out) {
    for (int64_t step = 0; step < steps; ++step, factors += step_stride, lines += kQueries) {
      Floats line[kVectors];
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) line[v] = load(lines + v * kLanes);
      LOCKSTEP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats factor = splat(factors[row * row_stride]);
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = add_product(factor, line[v], sums[row][v]);
      }
    }
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) store(out + row * kQueries + v * kLanes, sums[row][v]);
    }
  }

  // Turns one register of queries' scores into weights, and gives the factor that shrinks earlier ones.
  Floats soften(int first_query, int64_t start, int64_t keys) {
    const auto score = [&](int64_t key) {
      const Floats raw = load(weights_ + key * kQueries + first_query);
      return load(positions_ + first_query) >= static_cast<float>(start + key) ? raw : splat(-kInfinity);
    };
    Floats peak = load(peaks_ + first_query);
    for (int64_t key = 0; key < keys; ++key) peak = max(peak, score(key));
    const Floats decay = exp(load(peaks_ + first_query) - peak);
    Floats total = load(totals_ + first_query) * decay;
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = exp(score(key) - peak);
      store(weights_ + key * kQueries + first_query, weight);
      total += weight;
    }
    store(peaks_ + first_query, peak), store(totals_ + first_query, total);
    return decay;
  }

  const Heads heads_;
  const LatentCache cache_;
  const LatentQueries mine_;
  const int64_t width_, depth_, first_position_;  // a latent's padded size, and a whole key's
  const int32_t* const blocks_;
  float* const queries_;  // [depth][kQueries], scaled
  float* const blends_;   // [width][kQueries], latents summed by weight
  float* const weights_;  // [kKeyTile][kQueries]
  float* const tile_;     // [kKeyTile][depth], the keys as floats
  float peaks_[kQueries], totals_[kQueries], positions_[kQueries];
};

void attend_latent(ThreadPool& pool, Input queries, Input rope_queries, Heads heads, Batch batch, LatentCache cache,
                   Output out) {
  const int64_t vectors_each = ceil_div(queries.count * heads.queries, kLanes * pool.size());
  const int64_t most = std::clamp<int64_t>(vectors_each, 1, kMostLatentVectors) * kLanes;
  std::vector<LatentQueries> tasks;
  for (const TokenRun run : token_runs(batch, queries.count)) {
    const int64_t count = run.count * heads.queries;
    for (int64_t first = 0; first < count; first += most) tasks.push_back({run, first, std::min(most, count - first)});
  }
  pool.for_each(tasks.size(), [&](int64_t task) {
    with_count<kMostLatentVectors>(ceil_div(tasks[task].count, kLanes), [&](auto vectors) {
      LatentTask<vectors()>(heads, batch, cache, tasks[task]).run(queries, rope_queries, out);
    });
  });
}
