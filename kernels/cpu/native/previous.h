// Pairs each token's row with the row of the token before it, across steps.

// state: [blocks][2 * width], a block's sixteenth row and then its latest. A full block may be
// read in the step that fills it, and a latest row is read before it is replaced: hence the order.
void pair_with_previous(ThreadPool& pool, Input in, Batch batch, Output state, Output out) {
  const int64_t width = in.width;
  const auto entry = [&](int64_t token, int64_t position) {
    const bool fills_block = position % kBlockTokens == kBlockTokens - 1;
    return state[batch.block_tables[batch.slots[token]][position / kBlockTokens]] + (fills_block ? 0 : width);
  };
  const auto follows = [&](int64_t token) {
    return token > 0 && token < in.count && batch.slots[token] == batch.slots[token - 1];
  };
  const auto keep = [&](bool filling) {
    for (int64_t token = 0; token < in.count; ++token) {
      const bool fills_block = batch.positions[token] % kBlockTokens == kBlockTokens - 1;
      if (fills_block == filling && (fills_block || !follows(token + 1))) {
        std::copy_n(in[token], width, entry(token, batch.positions[token]));
      }
    }
  };
  keep(true);
  for_each_row(pool, in.count, width, [&](int64_t token) {
    if (batch.positions[token] == 0) {
      std::fill_n(out[token], width, 0.0f);
    } else {
      std::copy_n(follows(token) ? in[token - 1] : entry(token, batch.positions[token] - 1), width, out[token]);
    }
    std::copy_n(in[token], width, out[token] + width);
  });
  keep(false);
}
