// Root-mean-square normalisation.

void rms_norm(ThreadPool& pool, Output in, Input addend, const float* gain, float epsilon, Output out) {
  const int64_t width = in.width;
  for_each_row(pool, in.count, width, [&](int64_t row) {
    if (addend.data) {
      for (int64_t i = 0; i < width; ++i) in[row][i] += addend[row][i];
    }
    const auto values = [&](int64_t start) { return load_up_to(in[row] + start, width - start, 0); };
    const float squares = sum_of(width, [&](int64_t start) { return values(start) * values(start); });
    const float scale = 1.0f / std::sqrt(squares / width + epsilon);
    for (int64_t start = 0; start < width; start += kLanes) {
      const Floats gains = load_up_to(gain + start, width - start, 0);
      store_up_to(out[row] + start, width - start, values(start) * scale * gains);
    }
  });
}
