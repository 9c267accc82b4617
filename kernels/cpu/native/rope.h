// Rotates queries and keys in place, and writes keys and values to the cache.

// Element i pairs with element i + half. rotation: `half` cosines, then `half` sines.
inline void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * rotation[i] - second * rotation[half + i];
    head[half + i] = second * rotation[i] + first * rotation[half + i];
  }
}

// Returns the scale, which takes 127 to the largest magnitude.
inline float round_to_bytes(const float* head, int64_t size, int8_t* bytes, int64_t stride) {
  const float scale = largest_magnitude(head, size) / INT8_MAX;
  for (int64_t i = 0; i < size; ++i) bytes[i * stride] = static_cast<int8_t>(nearest_short(head[i] / scale));
  return scale;
}

void rope_and_cache(ThreadPool& pool, Output qkv, Input rotations, Norm norm, Heads heads, Batch batch,
                    Cache cache) {
  with_element(cache, [&](auto stored) {
    using Stored = decltype(stored);
    for_each_row(pool, qkv.count, 4 * qkv.width, [&](int64_t token) {
      const int64_t position = batch.positions[token], offset = position % kBlockTokens;
      const int64_t block = batch.block_tables[batch.slots[token]][position / kBlockTokens];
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
        Stored* const keys = cache.keys<Stored>(block, head);
        Stored* const values = cache.values<Stored>(block, head);
        Stored* const cached_value = values + offset * cache.padded_size;
        if constexpr (std::is_same_v<Stored, int8_t>) {
          cache.scales(keys)[offset] = round_to_bytes(key, heads.size, keys + offset, kBlockTokens);
          cache.scales(values)[offset] = round_to_bytes(value, heads.size, cached_value, 1);
        } else {
          for (int64_t i = 0; i < heads.size; ++i) narrow(key[i], keys[offset + i * kBlockTokens]);
          for (int64_t i = 0; i < heads.size; ++i) narrow(value[i], cached_value[i]);
        }
        std::fill(cached_value + heads.size, cached_value + cache.padded_size, Stored{});
      }
    });
  });
}
