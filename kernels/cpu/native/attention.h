// Paged attention with a running softmax.
//
// A query meets its keys in tiles of 64 placed by absolute position. A key that it may not see
// gets a weight of exactly zero, which changes no sum while values are finite. So a query's result
// is the same whether it is decoded alone or prefilled among others.

constexpr int kKeyTile = 64;
constexpr int kBlocksInTile = kKeyTile / kBlockTokens;
constexpr int kQueryTile = 6;
constexpr int kSpan = kAccumulators / kQueryTile;  // registers of sums for each query
constexpr int kQueriesInTask = 48;                 // they share each key tile while it is in L1

// The queries of one run that read one KV head, ordered by token and then by head.
template <class Lines>
class AttentionTask {
  using Stored = typename Lines::Stored;

 public:
  AttentionTask(Heads heads, ScoreBiases biases, Batch batch, Cache cache, TokenRun run, int64_t next_token,
                int64_t kv_head)
      : cache_(cache), batch_(batch), run_(run), next_token_(next_token), slopes_(biases.slopes), sinks_(biases.sinks),
        scale_(heads.scale), softcap_(heads.softcap), window_(heads.window), kv_head_(kv_head),
        size_(heads.size), padded_(cache.padded_size),
        first_head_(std::max<int64_t>(0, kv_head * heads.group_size - heads.group_offset)),
        heads_(std::min(heads.queries, (kv_head + 1) * heads.group_size - heads.group_offset) - first_head_),
        count_(run.count * heads_), first_position_(batch.positions[run.first]),
        last_position_(first_position_ + run.count - 1), last_key_(batch.last_keys[run.end() - 1]),
        first_block_(std::max<int64_t>(0, first_position_ - window_ + 1) / kBlockTokens),
        blocks_(batch.block_tables[batch.slots[run.first]]),
        queries_(scratch_floats(count_ * (2 * padded_ + kStrands + 1))),
        blends_(queries_ + count_ * padded_), totals_(blends_ + count_ * padded_),
        peaks_(totals_ + count_ * kStrands) {}

  void run(Input qkv, Output out) {
    for (int64_t query = 0; query < count_; ++query) {
      const float* source = head_of(qkv, query);
      for (int64_t i = 0; i < size_; ++i) queries_[query * padded_ + i] = source[i] * scale_;
    }
    if (rounds()) round_factors<Lines>(queries_, count_ * padded_);
    std::fill(blends_, peaks_, 0.0f);
    std::fill_n(peaks_, count_, -1e30f);  // finite: a window may hide all of a query's first tile

    for (int64_t start = first_block_ / kBlocksInTile * kKeyTile; start <= last_key_; start += kKeyTile) {
      int64_t query = (count_ - 1) % kQueryTile + 1;
      with_count<kQueryTile>(query, [&](auto queries) { visit<queries(), true>(0, start); });
      for (; query < count_; query += kQueryTile) visit<kQueryTile, false>(query, start);
    }

    for (int64_t query = 0; query < count_; ++query) {
      float total = fold_strands(totals_ + query * kStrands);
      if (sinks_) total += exp(splat(sinks_[first_head_ + query % heads_] - peaks_[query]))[0];
      float* target = head_of(out, query);
      for (int64_t i = 0; i < size_; ++i) target[i] = blends_[query * padded_ + i] / total;
    }
  }

 private:
  bool rounds() const { return std::is_same_v<Stored, BFloat16> && cache_.inputs != Inputs::whole; }
  int64_t position_of(int64_t query) const { return first_position_ + query / heads_; }
  int64_t last_key_of(int64_t query) const { return batch_.last_keys[run_.first + query / heads_]; }

  template <class T>
  T* head_of(Rows<T> rows, int64_t query) const {
    return rows[run_.first + query / heads_] + (first_head_ + query % heads_) * size_;
  }

  // The keys of the tile after this one, or else of the first tile that the next task reads.
  std::array<const Stored*, kBlocksInTile> keys_after(int64_t start) const {
    const bool goes_on = start + kKeyTile <= last_key_;
    const int64_t token = goes_on ? run_.end() - 1 : next_token_;
    const int64_t first = goes_on ? start + kKeyTile : std::max<int64_t>(0, batch_.positions[token] - window_ + 1);
    const int32_t* blocks = batch_.block_tables[batch_.slots[token]];
    std::array<const Stored*, kBlocksInTile> keys;
    for (int i = 0; i < kBlocksInTile; ++i) {
      const int64_t position = std::min<int64_t>(first + i * kBlockTokens, batch_.last_keys[token]);
      keys[i] = cache_.keys<Stored>(blocks[position / kBlockTokens], kv_head_);
    }
    return keys;
  }

  // The first queries to visit a tile fetch its values while they score its keys, and then the next
  // tile's keys while they blend those values. Four blocks at once come faster than one by one.
  template <int kQueries, bool kFetches>
  void visit(int64_t first_query, int64_t start) {
    int64_t keys = kKeyTile;
    const bool reaches_all = start + kKeyTile <= batch_.last_keys[run_.first] + 1;
    if (!reaches_all) keys = std::min(keys, last_key_of(first_query + kQueries - 1) + 1 - start);
    if (keys <= 0) return;
    // Past the sequence's end and behind its window, the nearest block stands in; those scores are masked.
    int64_t blocks[kBlocksInTile];
    for (int64_t i = 0; i < kBlocksInTile; ++i) {
      blocks[i] = blocks_[std::max(first_block_, start / kBlockTokens + std::min(i, (keys - 1) / kBlockTokens))];
    }
    alignas(64) float weights[kQueries][kKeyTile], decays[kStrands] = {};
    score<kQueries, kFetches>(first_query, blocks, weights);
    const bool sees_all = !slopes_ && reaches_all && last_position_ - start < window_;
    for (int q = 0; q < kQueries; ++q) {
      apply_scales(weights[q], [&](int i) { return cache_.keys<Stored>(blocks[i], kv_head_); });
      for (int key = 0; softcap_ && key < kKeyTile; key += kLanes) store(weights[q] + key, softcapped(load(weights[q] + key), softcap_));
      if (!sees_all) mask(first_query + q, start, weights[q]);
    }
    soften<kQueries>(first_query, weights, decays);
    for (int q = 0; q < kQueries; ++q) {
      apply_scales(weights[q], [&](int i) { return cache_.values<Stored>(blocks[i], kv_head_); });
    }
    if (rounds()) round_factors<Lines>(weights[0], kQueries * kKeyTile);
    int64_t column = 0;
    for (; column + kSpan * kLanes <= padded_; column += kSpan * kLanes) {
      blend<kQueries, kSpan, kFetches>(first_query, column, start, keys, weights, decays);
    }
    for (; column < padded_; column += kLanes) {
      blend<kQueries, 1, kFetches>(first_query, column, start, keys, weights, decays);
    }
  }

  template <int kQueries, bool kFetches>
  void score(int64_t first_query, const int64_t* blocks, float (*scores)[kKeyTile]) const {
    for (int first_key = 0; first_key < kKeyTile; first_key += kSpan * kLanes) {
      const Stored* keys[kSpan];
      for (int v = 0; v < kSpan; ++v) {
        const int key = first_key + v * kLanes;
        keys[v] = cache_.keys<Stored>(blocks[key / kBlockTokens], kv_head_) + key % kBlockTokens;
      }
      Floats sums[kQueries][kSpan] = {};
      accumulate<Lines>(sums, queries_ + first_query * padded_, padded_, size_, kBlockTokens, [&](int64_t i, int v) {
        const Stored* line = keys[v] + i * kBlockTokens;
        if constexpr (kFetches) __builtin_prefetch(line + cache_.plane_size, 0, 2);  // the block's values
        return line;
      });
      LOCKSTEP_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kSpan; ++v) store(scores[q] + first_key + v * kLanes, sums[q][v]);
      }
    }
  }

  // An 8-bit key's scale goes onto its score, and a value's onto its weight.
  template <class Plane>
  void apply_scales(float* factors, const Plane& plane_of_block) const {
    if constexpr (sizeof(Stored) == 1) {
      LOCKSTEP_UNROLL
      for (int key = 0; key < kKeyTile; key += kLanes) {
        const float* scales = cache_.scales(plane_of_block(key / kBlockTokens)) + key % kBlockTokens;
        store(factors + key, load(factors + key) * load(scales));
      }
    }
  }

  // Hides the keys that lie past a query's last or behind its window, and applies ALiBi's penalty.
  void mask(int64_t query, int64_t start, float* scores) const {
    const float slope = slopes_ ? slopes_[first_head_ + query % heads_] : 0;
    const int64_t first_age = position_of(query) - start;
    const float least_age = position_of(query) - last_key_of(query);
    for (int key = 0; key < kKeyTile; key += kLanes) {
      const Floats ages = static_cast<float>(first_age - key) - lane_numbers();
      const Floats masked = ages >= least_age ? fma(splat(-slope), ages, load(scores + key)) : splat(-kInfinity);
      store(scores + key, ages < static_cast<float>(window_) ? masked : splat(-kInfinity));
    }
  }

  // Turns scores into weights relative to each query's highest score so far, and gives the factors
  // by which that shrinks all earlier weights.
  template <int kQueries>
  void soften(int64_t first_query, float (*scores)[kKeyTile], float* decays) {
    float* const peaks = peaks_ + first_query;
    LOCKSTEP_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      Floats highest = splat(peaks[q]);
      for (int key = 0; key < kKeyTile; key += kLanes) highest = max(highest, load(scores[q] + key));
      const float peak = largest_lane(highest);
      decays[q] = peaks[q] - peak;
      peaks[q] = peak;
    }
    for (int q = 0; q < kQueries; ++q) {
      const float peak = peaks[q];
      LOCKSTEP_UNROLL
      for (int key = 0; key < kKeyTile; key += kLanes) store(scores[q] + key, exp(load(scores[q] + key) - peak));
    }
    for (int q = 0; q < kQueries; q += kLanes) store(decays + q, exp(load(decays + q)));
    for (int q = 0; q < kQueries; ++q) {
      float* const totals = totals_ + (first_query + q) * kStrands;
      for (int strand = 0; strand < kStrands; strand += kLanes) {
        Floats total = load(totals + strand) * decays[q];
        for (int key = strand; key < kKeyTile; key += kStrands) total += load(scores[q] + key);
        store(totals + strand, total);
      }
    }
  }

  template <int kQueries, int kVectors, bool kFetches>
  void blend(int64_t first_query, int64_t column, int64_t start, int64_t keys,
             const float (*weights)[kKeyTile], const float* decays) {
    float* const blends = blends_ + first_query * padded_ + column;
    Floats sums[kQueries][kVectors];
    LOCKSTEP_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[q][v] = load(blends + q * padded_ + v * kLanes) * decays[q];
        // A decayed sum can be subnormal, which the bfloat16 instruction would take for zero.
        if (rounds()) sums[q][v] = zero_below(std::numeric_limits<float>::min(), sums[q][v]);
      }
    }
    const auto next_keys = kFetches ? keys_after(start) : decltype(keys_after(start)){};
    for (int64_t first_key = std::max<int64_t>(0, first_block_ * kBlockTokens - start); first_key < keys; first_key += kBlockTokens) {
      const int64_t position = start + first_key;
      const Stored* values = cache_.values<Stored>(blocks_[position / kBlockTokens], kv_head_) + column;
      const int64_t steps = std::min<int64_t>(kBlockTokens, keys - first_key);
      accumulate<Lines>(sums, &weights[0][first_key], kKeyTile, steps, padded_, [&](int64_t key, int v) {
        if constexpr (kFetches) {
          const uint64_t turn = static_cast<uint64_t>(first_key + key) / Lines::kLines * kVectors + v;
          const Stored* block = next_keys[turn % kBlocksInTile] + column * kBlockTokens;
          __builtin_prefetch(block + turn / kBlocksInTile * Lines::kLines * kLanes, 0, 2);
        }
        return values + key * padded_ + v * kLanes;
      });
    }
    LOCKSTEP_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) store(blends + q * padded_ + v * kLanes, sums[q][v]);
    }
  }

  const Cache cache_;
  const Batch batch_;
  const TokenRun run_;
  const int64_t next_token_;  // the first of the next task
  const float *const slopes_, *const sinks_;
  const float scale_, softcap_;
  const int64_t window_, kv_head_, size_, padded_, first_head_, heads_, count_, first_position_, last_position_, last_key_;
  const int64_t first_block_;  // those before it may have been freed
  const int32_t* const blocks_;
  float* const queries_;  // [count][padded], scaled
  float* const blends_;   // [count][padded], values summed by weight
  float* const totals_;   // [count][16], weights summed
  float* const peaks_;    // [count], the highest score so far
};

void attend(ThreadPool& pool, Input qkv, Heads heads, ScoreBiases biases, Batch batch, Cache cache, Output out) {
  const std::vector<TokenRun> runs = token_runs(batch, qkv.count, ceil_div(kQueriesInTask, heads.group_size));
  const int64_t run_count = runs.size();
  with_lines(cache, [&](auto lines) {
    pool.for_each(cache.heads * run_count, [&](int64_t task) {
      const TokenRun run = runs[task % run_count];
      const int64_t next_token = runs[(task + 1) % run_count].first;
      AttentionTask<decltype(lines)>(heads, biases, batch, cache, run, next_token, task / run_count).run(qkv, out);
    });
  });
}
