// How a matmul is cut into tasks, and what becomes of its sums.

// A core draws more from memory through several streams than through one. So few rows, which leave
// registers to spare, meet a bundle of panels at once.
constexpr int bundle_for(int64_t rows) {
  return std::clamp<int64_t>((kAccumulators - 1) / (rows * kPanelColumns / kLanes), 1, 6);
}

// Which way is fastest depends on the core. Zen, with AVX-512, draws most from memory through one
// stream, broadcasts best within a multiplication, and widens weights in pipes that do not multiply.
enum class Core { other, zen };

constexpr int members_for(Core core, int64_t rows) { return core == Core::zen ? 1 : bundle_for(rows); }

inline Core this_core() {
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16  // as every Zen with AVX-512 does
  if (__builtin_cpu_is("amd")) return Core::zen;
#endif
  return Core::other;
}

// Cuts rows into parts of nearly equal height: 16 rows run as 8 and 8, not 12 and 4.
class RowParts {
 public:
  RowParts(int64_t rows, int64_t tallest) : count(ceil_div(rows, tallest)), least_(rows / count), taller_(rows % count) {}
  int64_t start(int64_t part) const { return part * least_ + std::min(part, taller_); }
  int64_t height(int64_t part) const { return least_ + (part < taller_); }

  const int64_t count;

 private:
  const int64_t least_, taller_;
};

// Panels that are multiplied together.
struct Bundle {
  int64_t first, step, end;

  bool has(int member) const { return first + member * step < end; }
  // A bundle that runs out of panels repeats its first, and the sums are dropped.
  int64_t panel(int member) const { return first + has(member) * member * step; }
};

// Calls `body(band, bundle)` for each band of rows and each bundle of up to `size` panels. A thread
// gets whole bands, or else a run of panels. A bundle's panels lie evenly apart in that run, so that
// the next bundle goes on where each stream stopped.
template <class Body>
void for_each_bundle(ThreadPool& pool, int64_t bands, int64_t panels, int size, const Body& body) {
  if (panels == 0) return;
  const int64_t runs = std::min(panels, ceil_div(pool.size(), bands)), steps = ceil_div(panels, runs * size);
  pool.for_each(bands * runs * steps, [&](int64_t task) {
    const int64_t run = task / steps % runs;
    const Bundle bundle{panels * run / runs + task % steps, steps, panels * (run + 1) / runs};
    if (bundle.has(0)) body(task / steps / runs, bundle);
  });
}

// Weights to fetch from memory while others are being multiplied.
struct Lookahead {
  static constexpr int64_t kBytes = 6144;  // shared among a bundle's panels

  const char* next;
  int64_t stride;

  template <int kSpanBytes>
  LOCKSTEP_INLINE void fetch(int64_t step) const {
    LOCKSTEP_UNROLL
    for (int byte = 0; byte < kSpanBytes; byte += kLineBytes) __builtin_prefetch(next + step * stride + byte, 0, 2);
  }
};

// Asks for the lines that `finish` will write, which for many rows have left the cache.
inline void fetch_outputs(Epilogue epilogue, int64_t panel, Output out) {
  for (int64_t row = 0; row < out.count; ++row) {
    const float* const first = out[row] + panel * epilogue.panel_outputs();
    __builtin_prefetch(first, 1), __builtin_prefetch(first + epilogue.panel_outputs() - 1, 1);
  }
}

LOCKSTEP_INLINE void finish_columns(const float* sums, int64_t stride, Epilogue epilogue, int64_t first, int64_t count, Output out) {
  for (int64_t row = 0; row < out.count; ++row, sums += stride) {
    float* const target = out[row] + first;
    for (int column = 0; column < count; column += kLanes) {
      const int64_t room = count - column;
      Floats values = load(sums + column);
      if (epilogue.bias) values += load_up_to(epilogue.bias + first + column, room, 0);
      values = activate(epilogue.activation, values);
      if (epilogue.mode == Mode::add) values += load_up_to(target + column, room, 0);
      if (epilogue.mode == Mode::gate) {
        Floats up = load(sums + kHalfPanel + column);
        if (epilogue.bias) up += load_up_to(epilogue.up_bias + first + column, room, 0);
        values *= gated_factor(epilogue.activation, up);
      }
      store_up_to(target + column, room, values);
    }
  }
}

// sums: one panel's, with their rows `stride` apart. A gated panel holds sixteen gate columns and then
// their sixteen up columns.
inline void finish(const float* sums, int64_t stride, Epilogue epilogue, int64_t panel, Output out) {
  const int64_t first = panel * epilogue.panel_outputs(), count = std::min<int64_t>(epilogue.panel_outputs(), out.width - first);
  const auto is = [&](Mode mode, Activation activation) {
    return epilogue.mode == mode && epilogue.activation == activation && !epilogue.bias && count == epilogue.panel_outputs();
  };
  // The usual cases are compiled with no branch inside.
  if (is(Mode::store, Activation::none)) return finish_columns(sums, stride, {Mode::store, Activation::none}, first, kPanelColumns, out);
  if (is(Mode::add, Activation::none)) return finish_columns(sums, stride, {Mode::add, Activation::none}, first, kPanelColumns, out);
  if (is(Mode::gate, Activation::silu)) return finish_columns(sums, stride, {Mode::gate, Activation::silu}, first, kHalfPanel, out);
  finish_columns(sums, stride, epilogue, first, count, out);
}
