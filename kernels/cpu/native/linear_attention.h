// Mamba-2 and the gated delta rule, and the convolution before them, one token after another.
//
// Vectors run across channels, and never across a sum, so no register's width changes a bit.

constexpr int kConvChannels = 512;  // in a task

void causal_conv(ThreadPool& pool, Input in, Input taps, const float* bias, Batch batch, Output state, Output out) {
  constexpr int kKept = kConvTaps - 1;
  const std::vector<TokenRun> runs = token_runs(batch, in.count);
  const int64_t parts = ceil_div(in.width, kConvChannels);
  pool.for_each(runs.size() * parts, [&](int64_t task) {
    const TokenRun run = runs[task / parts];
    const int64_t first = task % parts * kConvChannels, width = std::min<int64_t>(kConvChannels, in.width - first);
    float before[kKept][kConvChannels] = {};
    for (int age = 0; age < kKept && batch.positions[run.first] > 0; ++age) {
      std::copy_n(state[batch.state_sources[run.first]] + age * in.width + first, width, before[age]);
    }
    for (int64_t token = run.first; token < run.end(); ++token) {
      const float* inputs[kConvTaps];
      for (int tap = 0; tap < kConvTaps; ++tap) {
        const int64_t source = token - kKept + tap;
        inputs[tap] = source >= run.first ? in[source] + first : before[kKept + source - run.first];
      }
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats sum = load_up_to(bias + first + i, width - i, 0);
        LOCKSTEP_UNROLL
        for (int tap = 0; tap < kConvTaps; ++tap) {
          sum = fma(load_up_to(taps[tap] + first + i, width - i, 0), load_up_to(inputs[tap] + i, width - i, 0), sum);
        }
        store_up_to(out[token] + first + i, width - i, activate(Activation::silu, sum));
      }
      for (int age = 0; age < kKept && batch.state_targets[token] >= 0; ++age) {
        std::copy_n(inputs[age + 1], width, state[batch.state_targets[token]] + age * in.width + first);
      }
    }
  });
}

// One value head over one run. Its state is kept in strips of columns, [key_size][strip] each. A
// strip is independent of the others, so it stays in L1 while all the tokens pass.
template <bool kIsDelta>
class RecurrentTask {
  static constexpr int kVectors = kAccumulators / 6, kStrip = kVectors * kLanes;

  // A token's scalars. The delta rule's query and key are scaled only once they have been summed.
  struct Factors { float decay, rate, key_scale, query_scale; };

 public:
  RecurrentTask(Recurrence layer, Batch batch, Input qkv, TokenRun run, int64_t head)
      : layer_(layer), batch_(batch), qkv_(qkv), run_(run), head_(head), depth_(layer.key_size),
        query_column_((head + layer.group_offset) / layer.group_size * depth_),
        strip_(scratch_floats(depth_ * kStrip + 4 * run.count)), factors_(strip_ + depth_ * kStrip) {}

  void run(Input gates, Output state, Output out) {
    for (int64_t token = run_.first; token < run_.end(); ++token) {
      const Factors factors = factors_for(token, gates[token]);
      std::memcpy(factors_ + 4 * (token - run_.first), &factors, sizeof factors);
    }
    for (int64_t column = 0; column < layer_.value_size; column += kStrip) run_strip(column, state, out);
  }

 private:
  const float* query(int64_t token) const { return qkv_[token] + query_column_; }
  const float* key(int64_t token) const { return query(token) + layer_.keys * depth_; }

  Factors factors_for(int64_t token, const float* gates) const {
    const double raw = gates[head_] + layer_.step_bias[head_];
    const float step = raw > 20 ? raw : std::log1p(std::exp(raw));
    const float decay = exp(splat(-layer_.decay_rate[head_] * step))[0];
    if constexpr (!kIsDelta) return {decay, step, 1, 1};
    const auto inverse_length = [&](const float* vector) {
      const auto from = [&](int64_t start) { return load_up_to(vector + start, depth_ - start, 0); };
      return 1 / std::sqrt(sum_of(depth_, [&](int64_t start) { return from(start) * from(start); }) + 1e-6f);
    };
    return {decay, activate(Activation::sigmoid, splat(gates[layer_.values + head_]))[0], inverse_length(key(token)),
            inverse_length(query(token)) / std::sqrt(static_cast<float>(depth_))};
  }

  void run_strip(int64_t column, Output state, Output out) {
    const int64_t width = std::min<int64_t>(kStrip, layer_.value_size - column), first = head_ * layer_.value_size + column;
    const bool is_blank = batch_.positions[run_.first] == 0;
    const float* const source = state[batch_.state_sources[run_.first]] + first * depth_;
    Floats recalled[kVectors] = {};  // the state times the next token's key
    for (int64_t i = 0; i < depth_; ++i) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats line = is_blank ? Floats{} : load_up_to(source + i * width + v * kLanes, width - v * kLanes, 0);
        store(strip_ + i * kStrip + v * kLanes, line);
        if constexpr (kIsDelta) recalled[v] = fma(line, splat(key(run_.first)[i]), recalled[v]);
      }
    }
    for (int64_t token = run_.first; token < run_.end(); ++token) {
      advance(token, qkv_[token] + 2 * layer_.keys * depth_ + first, width, recalled, out[token] + first);
      if (batch_.state_targets[token] < 0) continue;
      float* const target = state[batch_.state_targets[token]] + first * depth_;
      for (int64_t i = 0; i < depth_; ++i) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kStrip; v += kLanes) store_up_to(target + i * width + v, width - v, load(strip_ + i * kStrip + v));
      }
    }
  }

  // One pass updates the strip, reads it with the query, and recalls it with the next token's key.
  LOCKSTEP_INLINE void advance(int64_t token, const float* value, int64_t width, Floats (&recalled)[kVectors], float* out) {
    const auto factors = read_as<Factors>(factors_ + 4 * (token - run_.first));
    const float *q = query(token), *k = key(token), *next_k = key(std::min(token + 1, run_.end() - 1));
    Floats values[kVectors], written[kVectors], read[kVectors] = {};
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load_up_to(value + v * kLanes, width - v * kLanes, 0);
      written[v] = (values[v] - recalled[v] * (factors.decay * factors.key_scale)) * (factors.rate * factors.key_scale);
      recalled[v] = Floats{};
    }
    float* line = strip_;
    for (int64_t i = 0; i < depth_; ++i, line += kStrip) {
      const Floats this_key = splat(k[i]), this_query = splat(q[i]), next_key = splat(next_k[i]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats updated = fma(this_key, written[v], load(line + v * kLanes) * factors.decay);
        store(line + v * kLanes, updated);
        read[v] = fma(updated, this_query, read[v]);
        if constexpr (kIsDelta) recalled[v] = fma(updated, next_key, recalled[v]);
      }
    }
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats result = kIsDelta ? read[v] * factors.query_scale : fma(values[v], splat(layer_.skip[head_]), read[v]);
      store_up_to(out + v * kLanes, width - v * kLanes, result);
    }
  }

  const Recurrence layer_;
  const Batch batch_;
  const Input qkv_;
  const TokenRun run_;
  const int64_t head_, depth_, query_column_;
  float* const strip_;    // [depth][kStrip]
  float* const factors_;  // a Factors for each token
};

void linear_attention(ThreadPool& pool, Input qkv, Input gates, Recurrence layer, Batch batch, Output state, Output out) {
  const std::vector<TokenRun> runs = token_runs(batch, qkv.count);
  const int64_t run_count = runs.size();
  pool.for_each(layer.values * run_count, [&](int64_t task) {
    const TokenRun run = runs[task % run_count];
    if (layer.skip) return RecurrentTask<false>(layer, batch, qkv, run, task / run_count).run(gates, state, out);
    RecurrentTask<true>(layer, batch, qkv, run, task / run_count).run(gates, state, out);
  });
}
