// A mixture of experts. Token t's choices are rows t * k to t * k + k - 1, in the experts' order.

constexpr int kExpertTasksPerThread = 4;

// Some of one expert's panels, against all the rows that chose it.
struct ExpertTask { int64_t expert, first_row, rows, first_panel, panels; };

// Each expert's rows go through one matmul, so its weights are read once. The experts are one job:
// each is too small to be worth a wait for every thread. A choice of `expert_count` gives zeros.
template <class Weights, auto matmul>
void expert_linear(ThreadPool& pool, Input in, Weights all, int64_t expert_count, Rows<const int32_t> choices,
                   Epilogue epilogue, Output out) {
  const auto expert_of = [&](int64_t row) { return choices[row / choices.width][row % choices.width]; };
  std::vector<int32_t> ends(expert_count + 2), targets(out.count), sources(out.count);
  for (int64_t row = 0; row < out.count; ++row) ++ends[expert_of(row) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());  // starts, until the rows are placed
  for (int64_t row = 0; row < out.count; ++row) {
    const int32_t place = ends[expert_of(row)]++;
    targets[place] = row, sources[place] = in.count == out.count ? row : row / choices.width;
    if (expert_of(row) == expert_count) std::fill_n(out[row], out.width, 0.0f);
  }

  const int64_t panels = all.count / std::max<int64_t>(expert_count, 1);
  std::vector<ExpertTask> tasks;
  for (int64_t expert = 0, first_row = 0; expert < expert_count; first_row = ends[expert++]) {
    const int64_t rows = ends[expert] - first_row;
    const int64_t parts = rows ? std::min(panels, ceil_div(rows * kExpertTasksPerThread * pool.size(), out.count)) : 0;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first = panels * part / parts;
      tasks.push_back({expert, first_row, rows, first, panels * (part + 1) / parts - first});
    }
  }

  pool.for_each(tasks.size(), [&](int64_t number) {
    static thread_local ThreadPool this_thread(1);
    const ExpertTask task = tasks[number];
    const int64_t column = task.first_panel * epilogue.panel_outputs();
    const Epilogue own = epilogue.of_expert(task.expert, out.width, column);
    matmul(this_thread, {in.data, task.rows, in.width, in.stride, &sources[task.first_row]},
           all.part(task.expert, task.expert * panels + task.first_panel, task.panels), own,
           {out.data + column, task.rows, out.width - column, out.stride, &targets[task.first_row]});
  });
}

void sum_experts(ThreadPool& pool, Input results, Input weights, bool adds, Output out) {
  for_each_row(pool, out.count, out.width, [&](int64_t token) {
    float* __restrict const total = out[token];
    if (!adds) std::fill_n(total, out.width, 0.0f);
    for (int64_t choice = 0; choice < weights.width; ++choice) {
      const float weight = weights[token][choice], *result = results[token * weights.width + choice];
      for (int64_t i = 0; i < out.width; ++i) total[i] += weight * result[i];
    }
  });
}
