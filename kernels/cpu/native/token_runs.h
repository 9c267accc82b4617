// Cuts a step's tokens into runs: consecutive tokens of one sequence.

struct TokenRun {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

inline std::vector<TokenRun> token_runs(const Batch& batch, int64_t tokens, int64_t longest = INT64_MAX) {
  std::vector<TokenRun> runs;
  for (int64_t token = 0; token < tokens; ++token) {
    const bool continues = token > 0 && batch.slots[token] == batch.slots[token - 1] &&
                           batch.positions[token] == batch.positions[token - 1] + 1;
    if (continues && runs.back().count < longest) {
      ++runs.back().count;
    } else {
      runs.push_back({token, 1});
    }
  }
  return runs;
}
