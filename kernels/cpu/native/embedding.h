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

void embed(ThreadPool& pool, const int32_t* tokens, Panels table, int64_t first_token,
           int64_t token_count, float scale, Output out) {
  with_element(table.element, [&](auto weight) {
    look_up(pool, tokens, first_token, token_count, out, [&](int64_t column, float* row) {
      const auto* weights = static_cast<const decltype(weight)*>(table.data);
      for (int64_t k = 0; k < table.depth; ++k) row[k] = widen(weights[table.place(column, k)]) * scale;
    });
  });
}

void quantised_embed(ThreadPool& pool, const int32_t* tokens, QuantisedPanels table, int64_t first_token,
                     int64_t token_count, float scale, Output out) {
  with_codes(table.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    look_up(pool, tokens, first_token, token_count, out, [&](int64_t column, float* row) {
      const QuantisedPanels panel = table.part(column / kPanelColumns, table.count);
      const auto* words = static_cast<const typename Codes::Word*>(panel.codes) + column % kPanelColumns;
      const uint32_t* scales = panel.scales + column % kPanelColumns;
      for (int64_t k = 0; k < table.depth; ++k) {
        const float weight = Codes::weight(words[k / Codes::kInputsInWord * kPanelColumns], k % Codes::kInputsInWord,
                                           scales[k / table.group_size * kPanelColumns]);
        row[table.order ? table.order[k] : k] = weight * scale;
      }
    });
  });
}
