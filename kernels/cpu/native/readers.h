// Readers take weights out of a panel, one register's width of its columns at a time. A step is what
// one input meets, or one pair of twins. `read` gives the `kSteps` that begin at `step`, and must
// go through the panel in order.

// The weights of two consecutive inputs, or those inputs themselves.
struct Twins { BFloat16 later, earlier; };

// What a kind of weight is multiplied in.
template <class Weight>
using RegisterFor = std::conditional_t<std::is_same_v<Weight, Twins>, Integers, Floats>;

// One register of weights from each half of a panel.
template <class Weight>
struct WeightPair {
  RegisterFor<Weight> halves[2];

  RegisterFor<Weight> low() const { return halves[0]; }
  RegisterFor<Weight> high() const { return halves[1]; }
};

// These take one register until they are used.
template <>
struct WeightPair<BFloat16> {
  Words words;

  Floats low() const { return (Floats)(words << 16); }
  Floats high() const { return (Floats)(words & 0xffff0000); }
};

inline Floats splat(float input, Floats) { return splat(input); }
inline Integers splat(const float& twins, Integers) { return read_as<int32_t>(&twins) + Integers{}; }

template <class Stored>
class PlainReader {
 public:
  using Weight = Stored;
  static constexpr int kSteps = 1, kStepBytes = kPanelColumns * sizeof(Weight);

  PlainReader() = default;
  PlainReader(const Panels& panels, int64_t panel, int column)
      : start_(static_cast<const char*>(panels.panel(panel)) + column * kColumnBytes) {}

  const char* address(int64_t step) const { return start_ + step * kStepBytes; }

  LOCKSTEP_INLINE void read(int64_t step, WeightPair<Weight> (&steps)[kSteps]) const {
    const Weight* line = reinterpret_cast<const Weight*>(address(step));
    if constexpr (kSharesWords) {
      steps[0] = {read_as<Words>(line)};
    } else if constexpr (std::is_same_v<Weight, Twins>) {
      steps[0] = {read_as<Integers>(line), read_as<Integers>(line + kHalfPanel)};
    } else {
      steps[0] = {load(line), load(line + kHalfPanel)};
    }
  }

 private:
  static constexpr bool kSharesWords = std::is_same_v<Weight, BFloat16>;  // columns j and j + 16 do
  static constexpr int kColumnBytes = kSharesWords ? 4 : sizeof(Weight);

  const char* start_;
};

template <class Stored>
class CompactReader {
 public:
  using Weight = Stored;
  static constexpr int kSteps = CompactBlock::kPlainLines * kLineBytes / PlainReader<Weight>::kStepBytes;
  static constexpr int kStepBytes = sizeof(CompactBlock) / kSteps;

  CompactReader() = default;
  CompactReader(const Panels& panels, int64_t panel, int column) : first_place_(4 * column) {
    const auto* header = static_cast<const CompactHeader*>(panels.panel(panel));
    start_ = reinterpret_cast<const char*>(header + 1) + first_place_;
    patch_ = panels.patches + header->first_patch;
    high_bytes_ = in_every_sixteen(header->high_bytes);
  }

  const char* address(int64_t step) const { return start_ + step * kStepBytes; }

  LOCKSTEP_INLINE void read(int64_t step, WeightPair<Weight> (&steps)[kSteps]) {
    const char* block = address(step);
    const Bytes picks = read_as<Bytes>(block + offsetof(CompactBlock, picks));
    Bytes first = pick(high_bytes_, picks & 15), second = pick(high_bytes_, (Bytes)((Words)picks >> 4) & 15);
    for (; __builtin_expect(patch_->block * kSteps == step, 0); ++patch_) {
      const Bytes places = byte_numbers() + first_place_, high_byte = patch_->high_byte + Bytes{};
      first = places == patch_->place ? high_byte : first;
      second = places + kLineBytes == patch_->place ? high_byte : second;
    }
    const auto [a, b] = join_bytes(read_as<Bytes>(block), first);
    const auto [c, d] = join_bytes(read_as<Bytes>(block + kLineBytes), second);
    if constexpr (std::is_same_v<Weight, Twins>) {
      steps[0] = {(Integers)a, (Integers)b}, steps[1] = {(Integers)c, (Integers)d};
    } else {
      steps[0] = {(Words)a}, steps[1] = {(Words)b};
      steps[2] = {(Words)c}, steps[3] = {(Words)d};
    }
  }

 private:
  static Bytes byte_numbers() { return (Bytes)(__builtin_convertvector(lane_numbers(), Words) * 0x04040404 + 0x03020100); }

  static Bytes in_every_sixteen(const uint8_t* sixteen) {
    uint8_t bytes[sizeof(Bytes)];
    for (size_t start = 0; start < sizeof bytes; start += 16) std::memcpy(bytes + start, sixteen, 16);
    return read_as<Bytes>(bytes);
  }

  Bytes high_bytes_;
  const char* start_;
  const Patch* patch_;
  uint8_t first_place_;
};

// Calls `body` with a blank reader of the type that suits `panels`.
template <class Body>
inline void with_reader(const Panels& panels, const Body& body) {
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16
  if (panels.inputs == Inputs::paired) return panels.patches ? body(CompactReader<Twins>{}) : body(PlainReader<Twins>{});
#endif
  if (panels.patches) return body(CompactReader<BFloat16>{});
  with_element(panels.element, [&](auto weight) { body(PlainReader<decltype(weight)>{}); });
}
