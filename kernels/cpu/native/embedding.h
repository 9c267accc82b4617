// Looks tokens up in a packed matrix, so that a tied output head needs no second copy.

void embed(ThreadPool& pool, const int32_t* tokens, Panels table, int64_t first_token,
           int64_t token_count, float scale, Output out) {
  with_element(table.element, [&](auto weight) {
    for_each_row(pool, out.count, out.width, [&](int64_t row) {
      const int64_t column = tokens[row] - first_token;
      if (column < 0 || column >= token_count) return (void)std::fill_n(out[row], out.width, 0.0f);
      const auto* source = static_cast<const decltype(weight)*>(table.data) +
                           column / kPanelColumns * table.depth * kPanelColumns +
                           place_in_panel(table.element, column % kPanelColumns);
      for (int64_t k = 0; k < table.depth; ++k) out[row][k] = widen(source[k * kPanelColumns]) * scale;
    });
  });
}
