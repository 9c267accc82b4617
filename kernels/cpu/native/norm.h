// RMSNorm, and LayerNorm, which also takes out the mean and adds a shift.

inline void normalise(const float* in, int64_t width, Norm norm, float* out) {
  const auto from = [&](const float* row, int64_t start) { return load_up_to(row + start, width - start, 0); };
  const float mean = norm.shift ? sum_of(width, [&](int64_t start) { return from(in, start); }) / width : 0;
  const auto centred = [&](int64_t start) { return load_up_to(in + start, width - start, mean) - mean; };
  const float squares = sum_of(width, [&](int64_t start) { return centred(start) * centred(start); });
  const float scale = 1.0f / std::sqrt(squares / width + norm.epsilon);
  for (int64_t start = 0; start < width; start += kLanes) {
    const Floats scaled = centred(start) * scale * from(norm.gain, start);
    store_up_to(out + start, width - start, norm.shift ? scaled + from(norm.shift, start) : scaled);
  }
}

void norm(ThreadPool& pool, Output in, Input addend, float scale, Norm weights, Output out) {
  const int64_t size = in.width / weights.groups;
  for_each_row(pool, in.count, in.width, [&](int64_t row) {
    if (addend.data) {
      for (int64_t i = 0; i < in.width; ++i) in[row][i] = (in[row][i] + addend[row][i]) * scale;
    }
    if (!weights.gain) return (void)std::memmove(out[row], in[row], in.width * sizeof(float));
    for (int64_t start = 0; start < in.width; start += size) {
      normalise(in[row] + start, size, {weights.gain + start, weights.shift, weights.epsilon}, out[row] + start);
    }
  });
}
