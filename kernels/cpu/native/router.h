// Chooses each token's experts, and weighs them.

// Marks the `count` highest merits, the first of equals before the others. None may be a NaN.
inline void mark_best(const float* merits, int64_t size, int64_t count, float* is_marked) {
  std::fill_n(is_marked, size, 0.0f);
  for (; count > 0; --count) {
    int64_t best = -1;
    for (int64_t i = 0; i < size; ++i) {
      if (!is_marked[i] && (best < 0 || merits[i] > merits[best])) best = i;
    }
    is_marked[best] = 1;
  }
}

// room: for two floats for each group.
inline void keep_best_groups(const Router& router, int64_t size, float* merits, float* room) {
  for (int64_t group = 0; group < router.groups; ++group) {
    float best[2];
    std::partial_sort_copy(merits + group * size, merits + (group + 1) * size, best, best + 2, std::greater<>());
    room[group] = best[0] + best[1];
  }
  float* const is_kept = room + router.groups;
  mark_best(room, router.groups, router.chosen_groups, is_kept);
  for (int64_t group = 0; group < router.groups; ++group) {
    if (!is_kept[group]) std::fill_n(merits + group * size, size, -kInfinity);
  }
}

void route(ThreadPool& pool, Input scores, Router router, Rows<int32_t> experts, Output weights) {
  const int64_t count = scores.width, padded = ceil_div(count, kLanes) * kLanes;
  for_each_row(pool, scores.count, 16 * count, [&](int64_t token) {
    float *const merits = scratch_floats(3 * padded), *const shares = merits + padded, *const is_chosen = shares + padded;
    for (int64_t i = 0; i < count; ++i) merits[i] = scores[token][i] > -1e30f ? scores[token][i] : -1e30f;  // NaN ranks last
    const float peak = *std::max_element(merits, merits + count);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats some = load(merits + i);
      store(shares + i, router.is_sigmoid ? activate(Activation::sigmoid, some) : exp(some - peak));
    }
    for (int64_t i = 0; router.is_sigmoid && i < count; ++i) merits[i] = shares[i] + (router.bias ? router.bias[i] : 0);
    if (router.groups > 1) keep_best_groups(router, count / router.groups, merits, is_chosen);
    mark_best(merits, count, experts.width, is_chosen);

    float total = 0;
    for (int64_t i = 0; i < count; ++i) total += is_chosen[i] || !router.renormalises ? shares[i] : 0;
    if (router.is_sigmoid) total = router.renormalises ? total + 1e-20f : 1;
    for (int64_t i = 0, choice = 0; i < count; ++i) {
      if (!is_chosen[i]) continue;
      experts[token][choice] = i;
      weights[token][choice++] = shares[i] / total * (router.scales ? router.scales[i] : 1);
    }
  });
}
