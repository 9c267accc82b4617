// Rotates queries and keys in place, and writes keys and values to the cache.

// Element i pairs with element i + half. rotation: `half` cosines, then `half` sines.
inline void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * rotation[i] - second * rotation[half + i];
    head[half + i] = second * rotation[i] + first * rotation[half + i];
  }
}

// Stores a token's key or value in a plane: down a column if `is_transposed`, and else along a row.
// In 8 bits, its scale takes the largest code to the largest magnitude.
template <class Stored>
inline void write_head(const Cache& cache, Stored* plane, int64_t offset, bool is_transposed, const float* head, int64_t size) {
  Stored* const target = plane + (is_transposed ? offset : offset * cache.padded_size);
  const int64_t stride = is_transposed ? kBlockTokens : 1;
  if constexpr (sizeof(Stored) == 1) {
    const float scale = largest_magnitude(head, size) / (std::is_same_v<Stored, Float8> ? 448 : INT8_MAX);
    cache.scales(plane)[offset] = scale;
    for (int64_t i = 0; i < size; ++i) narrow(head[i] / scale, target[i * stride]);
  } else {
    for (int64_t i = 0; i < size; ++i) narrow(head[i], target[i * stride]);
  }
  if (!is_transposed) std::fill(target + size, target + cache.padded_size, Stored{});
}

// norm.groups says how many of queries, keys and values it has gains for.
void rope_and_cache(ThreadPool& pool, Output qkv, Rope rope, Norm norm, Heads heads, Batch batch, Cache cache) {
  with_element(cache, [&](auto stored) {
    using Stored = decltype(stored);
    for_each_row(pool, qkv.count, 4 * qkv.width, [&](int64_t token) {
      const int64_t position = batch.positions[token], offset = position % kBlockTokens, size = heads.size;
      const int64_t block = batch.block_tables[batch.slots[token]][position / kBlockTokens];
      for (int64_t head = 0; head < heads.queries + 2 * cache.heads; ++head) {
        float* const values = qkv[token] + head * size;
        const int kind = (head >= heads.queries) + (head >= heads.queries + cache.heads);
        if (norm.gain && kind < norm.groups) normalise(values, size, {norm.gain + kind * size, nullptr, norm.epsilon}, values);
        if (rope.rotations.data && kind < 2) rotate(values, rope.rotations[batch.rotation_rows[token]], size / 2);
        for (int64_t i = 0; rope.query_scales && kind == 0 && i < size; ++i) values[i] *= rope.query_scales[position];
      }
      for (int64_t head = 0; head < cache.heads; ++head) {
        const float* key = qkv[token] + (heads.queries + head) * size;
        write_head(cache, cache.keys<Stored>(block, head), offset, true, key, size);
        write_head(cache, cache.values<Stored>(block, head), offset, false, key + cache.heads * size, size);
      }
    });
  });
}

void rope_and_cache_latent(ThreadPool& pool, Output rope_queries, Output kv, Norm norm, Input rotations, Batch batch,
                           LatentCache cache) {
  const int64_t rope_size = rotations.width, size = kv.width - rope_size;
  with_element(cache.latents, [&](auto stored) {
    using Stored = decltype(stored);
    for_each_row(pool, kv.count, 4 * (kv.width + rope_queries.width), [&](int64_t token) {
      const int64_t position = batch.positions[token], offset = position % kBlockTokens;
      const int64_t block = batch.block_tables[batch.slots[token]][position / kBlockTokens];
      for (int64_t start = 0; start < rope_queries.width; start += rope_size) {
        rotate(rope_queries[token] + start, rotations[position], rope_size / 2);
      }
      float *const latent = kv[token], *const rope_key = latent + size;
      normalise(latent, size, norm, latent);
      rotate(rope_key, rotations[position], rope_size / 2);
      write_head(cache.latents, cache.latents.plane<Stored>(block), offset, false, latent, size);
      write_head(cache.rope_keys, cache.rope_keys.plane<Stored>(block), offset, false, rope_key, rope_size);
    });
  });
}
