// The matmul for many rows, which is bound by arithmetic. Each weight is widened once, onto a stage
// in the cache, and then a band of rows passes by.

constexpr int kStagedPanels = 2, kStagedColumns = kStagedPanels * kPanelColumns;
constexpr int kStagedRows = 6;  // in a tile. It is low and wide, since broadcasting an input is slow
constexpr int kStagedVectors = kAccumulators / kStagedRows;
constexpr int kMostBandRows = 258;
constexpr int kStepsPerFetch = 4;

// Few rows pass over a stage that stays in L1. For many, setting sums aside so often costs more.
constexpr int kShortStageSteps = kLanes == 8 ? 64 : 96, kLongStageSteps = 768, kMostRowsForShortStage = 36;

struct alignas(64) Stage {
  float weights[kLongStageSteps][kStagedColumns];
  float sums[kMostBandRows][kStagedColumns];

  static Stage& of_this_thread() {
    static thread_local const auto stage = std::make_unique<Stage>();
    return *stage;
  }
};

// Fetches both panels' next steps, spread evenly over all the passes over their present ones.
struct StageLookahead {
  const char* next;
  int64_t apart, stride;

  LOCKSTEP_INLINE void fetch() {
    __builtin_prefetch(next, 0, 2);
    __builtin_prefetch(next + apart, 0, 2);
    next += stride;
  }
};

// Fetches one panel's share of what is upcoming, in equal parts, so that no fetch has to queue.
class UpcomingShare {
 public:
  UpcomingShare() = default;
  UpcomingShare(Upcoming all, int64_t panel, int64_t panels, int64_t parts)
      : pieces_(all.pieces), line_(all.count * kPieceLines * panel / panels), end_(all.count * kPieceLines * (panel + 1) / panels),
        part_lines_(ceil_div(end_ - line_, std::max<int64_t>(parts, 1))) {}

  LOCKSTEP_INLINE void fetch_part() {
    for (const uint64_t end = std::min(end_, line_ + part_lines_); line_ < end; ++line_) {
      __builtin_prefetch(pieces_[line_ / kPieceLines] + line_ % kPieceLines * kLineBytes, 0, 2);
    }
  }

 private:
  static constexpr uint64_t kPieceLines = Upcoming::kPieceBytes / kLineBytes;
  const char* const* pieces_ = nullptr;
  uint64_t line_ = 0, end_ = 0, part_lines_ = 0;
};

struct StepRange { int64_t first, count; };

// Carries a tile of `sums` through the staged steps.
template <int kRows, int kVectors, class Register>
__attribute__((noinline)) const char* multiply_tile(const float* const* rows, StepRange steps, const float* weights,
                                                    StageLookahead ahead, float* sums) {
  const float* inputs[kRows];
  LOCKSTEP_UNROLL
  for (int row = 0; row < kRows; ++row) inputs[row] = rows[row] + steps.first;
  Floats totals[kRows][kVectors] = {};
  const auto each_total = [&](const auto& visit) __attribute__((always_inline)) {
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(totals[row][v], sums + row * kStagedColumns + v * kLanes);
    }
  };
  const auto add_step = [&](int64_t k) __attribute__((always_inline)) {
    Register line[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = read_as<Register>(weights + k * kStagedColumns + v * kLanes);
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Register input = splat(inputs[row][k], Register{});
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[row][v] = add_product(input, line[v], totals[row][v]);
    }
  };

  if (steps.first > 0) each_total([](Floats& total, const float* kept) { total = load(kept); });
  int64_t k = 0;
  for (; k + kStepsPerFetch <= steps.count; k += kStepsPerFetch) {
    ahead.fetch();
    LOCKSTEP_UNROLL
    for (int step = 0; step < kStepsPerFetch; ++step) add_step(k + step);
  }
  for (; k < steps.count; ++k) add_step(k);
  each_total([](Floats total, float* kept) { store(kept, total); });
  return ahead.next;
}

// One band of rows against one bundle.
template <class Reader>
class StagedTask {
  static constexpr int kPairs = kHalfPanel / kLanes;
  static constexpr int kLonePanelVectors = std::min(kStagedVectors, kPanelColumns / kLanes);

 public:
  StagedTask(Input in, const Panels& panels, Bundle bundle, Upcoming upcoming)
      : depth_(in.width), bundle_(bundle), members_(bundle.has(1) ? 2 : 1), tiles_(in.count, kStagedRows),
        stage_steps_(in.count <= kMostRowsForShortStage ? kShortStageSteps : kLongStageSteps) {
    for (int64_t row = 0; row < in.count; ++row) rows_[row] = in[row];
    const int64_t sweeps = ceil_div(depth_, stage_steps_) * tiles_.count * ceil_div(kPanelColumns, kStagedVectors * kLanes);
    for (int member = 0; member < kStagedPanels; ++member) {
      if (upcoming.count && member < members_) upcoming_[member] = {upcoming, bundle.panel(member), panels.count, sweeps};
      for (int pair = 0; pair < kPairs; ++pair) readers_[member][pair] = {panels, bundle.panel(member), pair * kLanes};
    }
  }

  void run(Epilogue epilogue, Output out) {
    int64_t first = 0;
    do {
      const StepRange steps{first, std::min(stage_steps_, depth_ - first)};
      first += steps.count;
      look_ahead_from(first);
      for (int member = 0; member < members_; ++member) fill_stage(member, steps);
      for (int64_t tile = 0; tile < tiles_.count; ++tile) {
        const int64_t first_row = tiles_.start(tile), height = tiles_.height(tile);
        with_count<kStagedRows>(height, [&](auto rows) {
          members_ == 1 ? sweep<rows(), kLonePanelVectors>(first_row, steps) : sweep<rows(), kStagedVectors>(first_row, steps);
        });
        for (int member = 0; first == depth_ && member < members_; ++member) {
          finish(stage_.sums[first_row] + member * kPanelColumns, kStagedColumns, epilogue, bundle_.panel(member),
                 out.part(first_row, height));
        }
      }
    } while (first < depth_);
  }

 private:
  // Past a panel's end lies the one that the next task takes.
  void look_ahead_from(int64_t step) {
    const int64_t passes = tiles_.count * ceil_div(members_ * kPanelColumns, kStagedVectors * kLanes);
    const char* next = readers_[0][0].address(step);
    ahead_ = {next, readers_[1][0].address(step) - next,
              std::min<int64_t>(ceil_div(kStepsPerFetch * Reader::kStepBytes, passes), kLineBytes)};
  }

  __attribute__((noinline)) void fill_stage(int member, StepRange steps) {
    Reader readers[kPairs];  // copies stay in registers
    std::copy_n(readers_[member], kPairs, readers);
    float* lines = stage_.weights[0] + member * kPanelColumns;
    for (int64_t k = steps.first; k < steps.first + steps.count; k += Reader::kSteps, lines += Reader::kSteps * kStagedColumns) {
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        WeightPair<typename Reader::Weight> weights[Reader::kSteps];
        readers[pair].read(k, weights);
        LOCKSTEP_UNROLL
        for (int step = 0; step < Reader::kSteps; ++step) {
          float* const line = lines + step * kStagedColumns + pair * kLanes;
          store(line, (Floats)weights[step].low()), store(line + kHalfPanel, (Floats)weights[step].high());
        }
      }
    }
    std::copy_n(readers, kPairs, readers_[member]);
  }

  template <int kRows, int kVectors>
  void sweep(int64_t first_row, StepRange steps) {
    for (int column = 0; column < members_ * kPanelColumns; column += kVectors * kLanes) {
      for (int at = column; at < column + kVectors * kLanes; at += kPanelColumns) upcoming_[at / kPanelColumns].fetch_part();
      ahead_.next = multiply_tile<kRows, kVectors, RegisterFor<typename Reader::Weight>>(
          rows_ + first_row, steps, stage_.weights[0] + column, ahead_, stage_.sums[first_row] + column);
    }
  }

  const int64_t depth_;
  const Bundle bundle_;
  const int members_;
  const RowParts tiles_;
  const int64_t stage_steps_;
  Stage& stage_ = Stage::of_this_thread();
  const float* rows_[kMostBandRows];
  Reader readers_[kStagedPanels][kPairs];
  StageLookahead ahead_;
  UpcomingShare upcoming_[kStagedPanels];
};

template <class Reader>
void staged_matmul(ThreadPool& pool, Input in, const Panels& panels, Epilogue epilogue, Output out) {
  const RowParts bands(in.count, kMostBandRows);
  for_each_bundle(pool, bands.count, panels.count, kStagedPanels, [&](int64_t band, Bundle bundle) {
    const int64_t first = bands.start(band), count = bands.height(band);
    StagedTask<Reader>(in.part(first, count), panels, bundle, epilogue.upcoming).run(epilogue, out.part(first, count));
  });
}
