// Looks tokens up in a packed matrix, so that a tied output head needs no second copy.

// `read(column, row)` writes one of the table's columns to a row of `out`.
template <class Read>
void look_up(ThreadPool& pool, const int32_t* tokens, int64_t first_token, int64_t token_count, Output out,
             const Read& read) {
  for_each_row(pool, out.count, out.width, [&](int64_t row) {
    const int64_t column = tokens[row] - first_token;
    if (column < 0 || column >= token_count) return (void)std::fill_n(out[row], out.width, 0.0f);
    read(column, out[row]);
  });
}

template <class Reader>
void read_column(const Panels& table, int64_t column, float scale, float* row) {
  using Weight = typename Reader::Weight;
  const int place = column % kHalfPanel, lane = place % kLanes;
  const bool is_high = column % kPanelColumns >= kHalfPanel;
  Reader reader(table, column / kPanelColumns, place - lane);
  const float* const end = row + table.depth;
  for (int64_t step = 0; row < end; step += Reader::kSteps) {
    WeightPair<Weight> pairs[Reader::kSteps];
    reader.read(step, pairs);
    for (const auto& pair : pairs) {
      const auto weight = (is_high ? pair.high() : pair.low())[lane];
      if constexpr (std::is_same_v<Weight, Twins>) {
        *row++ = widen(read_as<Twins>(&weight).earlier) * scale;
        *row++ = widen(read_as<Twins>(&weight).later) * scale;
      } else {
        *row++ = weight * scale;
      }
    }
  }
}

void embed(ThreadPool& pool, const int32_t* tokens, Panels table, int64_t first_token,
           int64_t token_count, float scale, Output out) {
  with_reader(table, [&](auto reader) {
    look_up(pool, tokens, first_token, token_count, out,
            [&](int64_t column, float* row) { read_column<decltype(reader)>(table, column, scale, row); });
  });
}

void quantised_embed(ThreadPool& pool, const int32_t* tokens, QuantisedPanels table, int64_t first_token,
                     int64_t token_count, float scale, Output out) {
  if (table.is_rotated()) {
    return look_up(pool, tokens, first_token, token_count, out,
                   [&](int64_t column, float* row) { read_rotated_column(table, column, scale, row); });
  }
  with_codes(table.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    look_up(pool, tokens, first_token, token_count, out, [&](int64_t column, float* row) {
      const QuantisedPanels panel = table.part(0, column / kPanelColumns, 1);
      const auto* words = static_cast<const typename Codes::Word*>(panel.codes) + column % kPanelColumns;
      const uint32_t* scales = panel.scales + column % kPanelColumns / kLanes * kLanes;
      uint32_t group_scale = 0;
      for (int64_t k = 0; k < table.depth; ++k) {
        if (k % table.group_size == 0) group_scale = Codes::scales_of(scales, k / table.group_size, table.scale_lines())[column % kLanes];
        const float weight = Codes::weight(words[k / Codes::kInputsInWord * kPanelColumns], k % Codes::kInputsInWord, group_scale);
        row[table.order ? table.order[k] : k] = weight * scale;
      }
    });
  });
}
