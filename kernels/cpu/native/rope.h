// Rotates queries and keys in place, and writes keys and values to the cache.

// Element i pairs with element i + half. rotation: `half` cosines, then `half` sines.
inline void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * rotation[i] - second * rotation[half + i];
    head[half + i] = second * rotation[i] + first * rotation[half + i];
  }
}

void rope_and_cache(ThreadPool& pool, Output qkv, Input rotations, Norm norm, Heads heads, Batch batch,
                    Cache cache) {
  with_element(cache.element, [&](auto stored) {
    using Stored = decltype(stored);
    for_each_row(pool, qkv.count, 4 * qkv.width, [&](int64_t token) {
      const int64_t position = batch.positions[token], offset = position % kBlockTokens;
      const int64_t block = batch.block_tables[batch.seats[token]][position / kBlockTokens];
      for (int64_t head = 0; head < heads.queries + cache.heads; ++head) {
        float* const values = qkv[token] + head * heads.size;
        if (norm.gain) {
          const float* gain = norm.gain + (head < heads.queries ? 0 : heads.size);
          normalise(values, heads.size, {gain, nullptr, norm.epsilon}, values);
        }
        rotate(values, rotations[position], heads.size / 2);
      }
      for (int64_t head = 0; head < cache.heads; ++head) {
        const float* key = qkv[token] + (heads.queries + head) * heads.size;
        const float* value = key + cache.heads * heads.size;
        Stored* cached_key = cache.keys<Stored>(block, head) + offset;
        Stored* cached_value = cache.values<Stored>(block, head) + offset * cache.padded_size;
        for (int64_t i = 0; i < heads.size; ++i) narrow(key[i], cached_key[i * kBlockTokens]);
        for (int64_t i = 0; i < heads.size; ++i) narrow(value[i], cached_value[i]);
        std::fill(cached_value + heads.size, cached_value + cache.padded_size, Stored{});
      }
    });
  });
}
