// The matmul. Every output is one chain of fused multiply-adds over the inputs, first to
// last, so rows, tiles and threads decide only when it is computed.

// Rounds rows to bfloat16. Twins take the place of one float.
inline Input round_inputs(ThreadPool& pool, Input in, Inputs form) {
  const int64_t width = form == Inputs::paired ? in.width / 2 : in.width;
  float* const room = scratch_floats(in.count * width);
  const auto rounded = [](float value) {
    BFloat16 narrowed;
    narrow(value, narrowed);
    return narrowed;
  };
  for_each_row(pool, in.count, in.width, [&](int64_t row) {
    const float* __restrict source = in[row];
    float* __restrict target = room + row * width;
    if (form == Inputs::rounded) {
      for (int64_t k = 0; k < width; ++k) target[k] = widen(rounded(source[k]));
      return;
    }
    for (int64_t k = 0; k < width; ++k) {
      const uint32_t twins = uint32_t{rounded(source[2 * k]).bits} << 16 | rounded(source[2 * k + 1]).bits;
      target[k] = read_as<float>(&twins);
    }
  });
  return {room, in.count, width, width};
}

template <class Reader>
void multiply(ThreadPool& pool, Input in, const Panels& panels, Epilogue epilogue, Output out) {
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16  // only then can it be Zen
  if (this_core() == Core::zen) return streamed_matmul<Reader, Core::zen>(pool, in, panels, epilogue, out);
#endif
  if (in.count <= kStreamedRows) return streamed_matmul<Reader, Core::other>(pool, in, panels, epilogue, out);
  if constexpr (kStrips > 1) {
    if (in.count <= 2 * kStripRows) return strip_matmul<Reader>(pool, in, panels, epilogue, out);
  }
  staged_matmul<Reader>(pool, in, panels, epilogue, out);
}

void linear(ThreadPool& pool, Input in, Panels panels, Epilogue epilogue, Output out) {
  if (in.count == 0) return;
  if (panels.inputs != Inputs::whole) in = round_inputs(pool, in, panels.inputs);
  with_reader(panels, [&](auto reader) { multiply<decltype(reader)>(pool, in, panels, epilogue, out); });
}
