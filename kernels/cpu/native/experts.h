// A mixture of experts. Token t's choices are rows t * k to t * k + k - 1, in the experts' order.

void route(ThreadPool& pool, Input scores, Rows<int32_t> experts, Output weights) {
  for_each_row(pool, scores.count, 16 * scores.width, [&](int64_t token) {
    const auto score = [&](int64_t expert) { return std::fmax(scores[token][expert], -1e30f); };  // NaN ranks last
    const auto is_better = [&](int32_t a, int32_t b) { return score(a) > score(b) || (score(a) == score(b) && a < b); };
    const int64_t chosen = experts.width;
    std::vector<int32_t> ranking(scores.width);
    std::iota(ranking.begin(), ranking.end(), 0);
    std::partial_sort_copy(ranking.begin(), ranking.end(), experts[token], experts[token] + chosen, is_better);
    const float peak = score(experts[token][0]);
    std::sort(experts[token], experts[token] + chosen);
    float total = 0;
    for (int64_t i = 0; i < chosen; ++i) total += weights[token][i] = exp(splat(score(experts[token][i]) - peak))[0];
    for (int64_t i = 0; i < chosen; ++i) weights[token][i] /= total;
  });
}

// Each expert's rows go through one matmul, so its weights are read once.
template <class Weights, auto matmul>
void expert_linear(ThreadPool& pool, Input in, Weights all, int64_t expert_count, Rows<const int32_t> choices,
                   Epilogue epilogue, Output out) {
  const auto expert_of = [&](int32_t row) { return choices[row / choices.width][row % choices.width]; };
  std::vector<int32_t> targets(out.count), sources(out.count);
  std::iota(targets.begin(), targets.end(), 0);
  std::stable_sort(targets.begin(), targets.end(), [&](int32_t a, int32_t b) { return expert_of(a) < expert_of(b); });
  for (int64_t i = 0; i < out.count; ++i) sources[i] = in.count == out.count ? targets[i] : targets[i] / choices.width;
  for (int64_t first = 0, end = 0; first < out.count; first = end) {
    const int64_t expert = expert_of(targets[first]);
    while (end < out.count && expert_of(targets[end]) == expert) ++end;
    matmul(pool, {in.data, end - first, in.width, in.stride, &sources[first]}, all.part(expert, expert_count), epilogue,
            {out.data, end - first, out.width, out.stride, &targets[first]});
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
