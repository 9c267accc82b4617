// Makes W8A8 and W4A8 codes of weights, and weights of those codes. The format is set out in kernels/quantised.py.

// Sixteen bytes that `pick` can look up in.
template <class Entry>
inline Bytes byte_table(const Entry& entry) {
  Bytes table;
  for (size_t byte = 0; byte < sizeof table; ++byte) table[byte] = entry(byte % 16);
  return table;
}

class EightBitRounding {
 public:
  static constexpr int kGroupBytes = 32;

  Floats best_scale(const RotatedGroups& groups) const { return groups.byte_scale<false>(); }
  static float in_steps(float scale) { return std::min<float>(std::ceil(scale), INT8_MAX); }  // a lower one would break the bound

  void write(const RotatedGroups& groups, Floats scale, int count, uint8_t* target) const {
    Integers codes[8];
    for (int part = 0; part < 8; ++part) codes[part] = nearest_integers(groups.parts[part] / scale) + kCodeOffset;
    for (int group = 0; group < count; ++group, target += kGroupBytes) {
      store_quarter(target, packed_bytes(codes), group), store_quarter(target + 16, packed_bytes(codes + 4), group);
    }
  }
};

class FourBitRounding {
 public:
  static constexpr int kGroupBytes = 16;

  FourBitRounding()
      : levels_(byte_table([](int code) { return kLevels[code]; })),
        doubled_midpoints_(byte_table([](int code) { return kLevels[code] + kLevels[std::max(code - 1, 0)]; })) {}

  // Tries scales near the one that takes the largest magnitude to the largest level, of either sign, as
  // the levels are not symmetrical. Each choice of codes is judged with the scale that fits it best.
  Floats best_scale(const RotatedGroups& groups) const {
    Floats peak = splat(kLeastScale);
    for (const Floats& part : groups.parts) peak = max(peak, magnitude(part));
    const Floats stretch = static_cast<float>(kLevels[0]) / group_max(peak);
    Floats best = {}, most_explained = splat(-1);
    for (float factor : {1.14f, 1.06f, 0.99f, 0.92f, 0.86f, -1.0f, -0.93f, -0.87f, -0.81f, -0.75f, 0.80f, -1.07f}) {
      Floats products = {}, squares = {};
      LOCKSTEP_UNROLL
      for (int part = 0; part < 8; ++part) {
        const Floats level = __builtin_convertvector(look_up(levels_, code_for(groups.parts[part] * (stretch * factor))), Floats);
        products = fma(level, groups.parts[part], products), squares = fma(level, level, squares);
      }
      products = group_sum(products);
      const Floats scale = products / group_sum(squares), explained = scale * products;
      best = explained <= most_explained ? best : scale;
      most_explained = max(most_explained, explained);
    }
    return best;
  }

  static float in_steps(float scale) { return std::nearbyint(scale); }

  void write(const RotatedGroups& groups, Floats scale, int count, uint8_t* target) const {
    Integers codes[8];
    for (int part = 0; part < 8; ++part) codes[part] = code_for(groups.parts[part] / scale);
    const Words words = packed_bytes(codes) | packed_bytes(codes + 4) << 4;
    for (int group = 0; group < count; ++group) store_quarter(target + group * kGroupBytes, words, group);
  }

 private:
  static Integers look_up(Bytes table, Integers places) { return (Integers)pick(table, (Bytes)(places << 24)) >> 24; }

  // A binary search for the nearest level.
  LOCKSTEP_INLINE Integers code_for(Floats values) const {
    Integers codes = {};
    LOCKSTEP_UNROLL
    for (int step = 8; step > 0; step /= 2) {
      codes += (values + values > __builtin_convertvector(look_up(doubled_midpoints_, codes + step), Floats)) & step;
    }
    return codes;
  }

  const Bytes levels_, doubled_midpoints_;
};

// A row's codes depend on that row alone, so they are the same on whichever rank holds it.
template <class Rounding>
void round_rows(ThreadPool& pool, Input weights, Rows<uint8_t> codes, Rows<int32_t> scale_words) {
  const int64_t count = ceil_div(weights.width, kRotatedGroup);
  for_each_row(pool, weights.count, 4 * weights.width, [&](int64_t row) {
    const Rounding rounding;
    const auto groups_from = [&](int64_t group) {
      return RotatedGroups(weights[row] + group * kRotatedGroup, weights.width - group * kRotatedGroup);
    };
    float* const scales = scratch_floats(4 * count + kLanes);  // each four times
    for (int64_t group = 0; group < count; group += kGroupsInRegister) store(scales + 4 * group, rounding.best_scale(groups_from(group)));

    const float step = largest_magnitude(scales, 4 * count) / INT8_MAX, of_row = step / kRotatedGroup;
    std::fill_n(scale_words[row], scale_words.width, 0);
    std::memcpy(scale_words[row] + scale_words.width - 1, &of_row, sizeof of_row);
    for (int64_t group = 0; group < count; ++group) {
      const float steps = std::isfinite(step) ? Rounding::in_steps(scales[4 * group] / step) : 0;
      reinterpret_cast<int8_t*>(scale_words[row])[group] = static_cast<int8_t>(steps);
      std::fill_n(scales + 4 * group, 4, steps * step);
    }
    for (int64_t group = 0; group < count; group += kGroupsInRegister) {
      rounding.write(groups_from(group), load(scales + 4 * group), std::min<int64_t>(kGroupsInRegister, count - group),
                     codes[row] + group * Rounding::kGroupBytes);
    }
  });
}

void round_weights(ThreadPool& pool, Input weights, Encoding encoding, Rows<uint8_t> codes, Rows<int32_t> scales) {
  (encoding == Encoding::w8a8 ? round_rows<EightBitRounding> : round_rows<FourBitRounding>)(pool, weights, codes, scales);
}

inline void read_rotated_column(const QuantisedPanels& table, int64_t column, float scale, float* row) {
  const QuantisedPanels panel = table.part(0, column / kPanelColumns, 1);
  const auto byte_of = [&](const void* lines, int64_t byte) {
    return static_cast<const uint8_t*>(lines)[(byte / 4 * kPanelColumns + column % kPanelColumns) * 4 + byte % 4];
  };
  const float of_row = read_as<float>(panel.scales + (table.scale_lines() - 1) * kPanelColumns + column % kPanelColumns);
  for (int64_t group = 0, start = 0; group < table.groups; ++group, start += kRotatedGroup) {
    float values[kRotatedGroup];
    for (int i = 0; i < kRotatedGroup; ++i) {
      values[i / 16 * 16 + i % 4 * 4 + i / 4 % 4] =
          table.encoding == Encoding::w8a8 ? byte_of(panel.codes, start + i) - kCodeOffset
                                           : kLevels[byte_of(panel.codes, start / 2 + i % 16) >> (i / 16 * 4) & 15];
    }
    const RotatedGroups integers(values, kRotatedGroup);
    const float factor = static_cast<int8_t>(byte_of(panel.scales, group)) * of_row;
    for (int i = 0; i < kRotatedGroup && start + i < table.depth; ++i) row[start + i] = integers.parts[i / 4][i % 4] * factor * scale;
  }
}
