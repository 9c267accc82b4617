// Bans, penalties, the draw of a token, and the normaliser of log-probabilities. A row is one task.

void apply_bitmask(ThreadPool& pool, Output logits, const int32_t* rows, Rows<const int32_t> masks) {
  pool.for_each(masks.count, [&](int64_t mask) {
    float* const row = logits[rows[mask]];
    for (int64_t first = 0; first < logits.width; first += 32) {
      const uint32_t word = masks[mask][first / 32];
      const int count = word == UINT32_MAX ? 0 : std::min<int64_t>(32, logits.width - first);
      for (int bit = 0; bit < count; ++bit) row[first + bit] = word >> bit & 1 ? row[first + bit] : -kInfinity;
    }
  });
}

void penalise(ThreadPool& pool, Output logits, Penalties penalties) {
  pool.for_each(logits.count, [&](int64_t row) {
    const int64_t slot = penalties.slots[row], length = penalties.positions[row] + 1;
    const float repetition = penalties.repetition[slot];
    const float presence = penalties.presence[slot], frequency = penalties.frequency[slot];
    if (repetition == 1 && presence == 0 && frequency == 0) return;

    const auto each_token = [&](int64_t start, const auto& visit) {
      for (int64_t position = start; position < length; ++position) {
        const int32_t token = penalties.history[slot][position];
        if (token >= 0 && token < logits.width) visit(token);
      }
    };
    constexpr float kAlreadyPenalised = -1;
    float* const times_generated = scratch_floats(logits.width);
    each_token(0, [&](int32_t token) { times_generated[token] = 0; });
    each_token(penalties.prompt_length[slot], [&](int32_t token) { ++times_generated[token]; });
    each_token(0, [&](int32_t token) {
      const float times = times_generated[token];
      if (times == kAlreadyPenalised) return;
      float& logit = logits[row][token];
      logit = logit > 0 ? logit / repetition : logit * repetition;
      if (times > 0) logit -= frequency * times + presence;
      times_generated[token] = kAlreadyPenalised;
    });
  });
}

struct Logits {
  const float* values;
  int64_t count;

  Floats from(int64_t start) const { return load_up_to(values + start, count - start, -kInfinity); }

  // A NaN counts as infinity, so that one test of the result finds every unusable row.
  float peak() const {
    Floats highest = splat(-kInfinity);
    for (int64_t start = 0; start < count; start += kLanes) {
      const Floats logits = from(start);
      highest = max(highest, logits == logits ? logits : splat(kInfinity));
    }
    return largest_lane(highest);
  }

  // The sum of `weights` over the tokens whose logit is at least `floor`.
  template <class Weights>
  float mass_from(float floor, const Weights& weights) const {
    return sum_of(count, [&](int64_t start) { return from(start) >= floor ? weights(start) : Floats{}; });
  }

  // The highest floor that keeps a mass of `wanted`. Bisecting the 32 bits of a float finds it
  // without a sort, and tokens that tie stay or go together.
  template <class Weights>
  float floor_keeping(float wanted, const Weights& weights) const {
    const auto float_at = [](uint32_t order) {
      const uint32_t bits = order >> 31 ? order ^ 0x80000000 : ~order;
      return read_as<float>(&bits);
    };
    uint32_t order = 0;
    for (uint32_t bit = 0x80000000; bit != 0; bit >>= 1) {
      if (mass_from(float_at(order | bit), weights) >= wanted) order |= bit;
    }
    return order == 0 ? -kInfinity : float_at(order);
  }
};

// Uniform on (0, 1): SplitMix64's output function, applied to a counter.
inline double noise(uint64_t key, uint64_t position, uint64_t token) {
  uint64_t bits = key + (position << 32 | token) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (static_cast<int64_t>(bits >> 32) + 0.5) * 0x1p-32;
}

// The tokens that top-k, top-p and min-p leave, and their weights, in this thread's scratch memory.
struct Candidates {
  Candidates(Logits logits, float peak, const Draws& draws, int64_t slot)
      : weights(scratch_floats(logits.count + kStrands)), logits_(logits), min_p_(draws.min_p[slot]) {
    const float temperature = draws.temperature[slot];
    for (int64_t start = 0; start < logits.count + kStrands - kLanes; start += kLanes) {
      store(weights + start, exp((logits.from(start) - peak) / temperature));
    }
    const auto by_weight = [&](int64_t start) { return load(weights + start); };
    const auto by_count = [&](int64_t) { return splat(1); };
    if (draws.top_k[slot] > 0 && draws.top_k[slot] < logits.count) {
      floor_ = logits.floor_keeping(draws.top_k[slot], by_count);
    }
    if (draws.top_p[slot] < 1) {
      const float wanted = draws.top_p[slot] * logits.mass_from(floor_, by_weight);
      floor_ = std::max(floor_, std::min(peak, logits.floor_keeping(std::max(wanted, 1.0f), by_weight)));
    }
  }

  bool has(int64_t token) const { return logits_.values[token] >= floor_ && weights[token] >= min_p_; }

  float* const weights;

 private:
  const Logits logits_;
  const float min_p_;
  float floor_ = -kInfinity;
};

// Gumbel-max, as a race: each token arrives after an exponential time divided by its weight.
inline int32_t draw(Logits logits, const Draws& draws, int64_t slot, int64_t position) {
  const float peak = logits.peak();
  if (!std::isfinite(peak)) return -1;
  if (draws.temperature[slot] == 0) return std::find(logits.values, logits.values + logits.count, peak) - logits.values;

  const Candidates candidates(logits, peak, draws, slot);
  int32_t winner = -1;
  double earliest = kInfinity;
  for (int64_t token = 0; token < logits.count; ++token) {
    const float weight = candidates.weights[token];
    if (!candidates.has(token) || weight == 0) continue;
    const double uniform = noise(draws.noise_key[slot], position, token);
    if (uniform >= earliest * weight) continue;  // -log(1 - u) >= u: most tokens need no logarithm
    const double arrival = -std::log1p(-uniform) / weight;
    if (arrival < earliest) earliest = arrival, winner = token;
  }
  return winner;
}

void sample(ThreadPool& pool, Input logits, Draws draws, int32_t* tokens) {
  pool.for_each(logits.count, [&](int64_t row) {
    tokens[row] = draw({logits[row], logits.width}, draws, draws.slots[row], draws.positions[row]);
  });
}

void cut_off(ThreadPool& pool, Input rows, Draws draws, float* floors) {
  pool.for_each(rows.count, [&](int64_t row) {
    const Logits logits{rows[row], rows.width};
    float lowest = logits.peak();
    const Candidates candidates(logits, lowest, draws, draws.slots[row]);
    for (int64_t token = 0; token < logits.count; ++token) {
      if (candidates.has(token)) lowest = std::min(lowest, logits.values[token]);
    }
    floors[row] = lowest;
  });
}

void log_sum_exp(ThreadPool& pool, Input rows, float* sums) {
  pool.for_each(rows.count, [&](int64_t row) {
    const Logits logits{rows[row], rows.width};
    const float peak = logits.peak();
    sums[row] = peak + std::log(sum_of(logits.count, [&](int64_t start) { return exp(logits.from(start) - peak); }));
  });
}
