// A mixture of experts. Token t's choices are rows t * k to t * k + k - 1, in the experts' order.

void route(ThreadPool& pool, Input scores, Rows<int32_t> experts, Output weights) {
  for_each_row(pool, scores.count, 16 * scores.width, [&](int64_t token) {
    const auto score = [&](int64_t expert) { return std::fmax(scores[token][expert], -1e30f); };  // NaN ranks last
    int64_t chosen = 0;
    float peak = -kInfinity, total = 0;
    for (int64_t expert = 0; expert < scores.width; ++expert) {
      int64_t ahead = 0;
      for (int64_t other = 0; other < scores.width; ++other) {
        ahead += score(other) > score(expert) || (score(other) == score(expert) && other < expert);
      }
      if (ahead < experts.width) experts[token][chosen++] = expert;
      peak = std::max(peak, score(expert));
    }
    for (int64_t i = 0; i < chosen; ++i) total += weights[token][i] = exp(splat(score(experts[token][i]) - peak))[0];
    for (int64_t i = 0; i < chosen; ++i) weights[token][i] /= total;
  });
}

// Each expert's rows go through one product, so its weights are read once.
template <class Weights, auto product>
void expert_linear(ThreadPool& pool, Input in, Weights all, int64_t expert_count, Rows<const int32_t> choices,
                   Epilogue epilogue, Output out) {
  std::vector<int32_t> sources, targets;
  for (int64_t expert = 0; expert < expert_count; ++expert) {
    sources.clear(), targets.clear();
    for (int64_t row = 0; row < out.count; ++row) {
      if (choices[row / choices.width][row % choices.width] != expert) continue;
      sources.push_back(in.count == out.count ? row : row / choices.width);
      targets.push_back(row);
    }
    const int64_t count = targets.size();
    product(pool, {in.data, count, in.width, in.stride, sources.data()}, all.part(expert, expert_count), epilogue,
            {out.data, count, out.width, out.stride, targets.data()});
  }
}

void add_experts(ThreadPool& pool, Input results, Input weights, Output out) {
  for_each_row(pool, out.count, out.width, [&](int64_t token) {
    for (int64_t choice = 0; choice < weights.width; ++choice) {
      const float* result = results[token * weights.width + choice];
      for (int64_t i = 0; i < out.width; ++i) out[token][i] += weights[token][choice] * result[i];
    }
  });
}
