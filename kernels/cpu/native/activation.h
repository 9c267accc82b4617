// Functions of single elements: activations, gates and the softcap.

constexpr float kSwigluLimit = 7;

inline Floats times_sigmoid(Floats x, Floats argument) { return x / (1.0f + exp(-argument)); }

// x times the normal distribution's tail, by Abramowitz and Stegun's 7.1.26 for erfc.
inline Floats gelu(Floats x) {
  const Floats z = max(x, -x) * 0.707106781f, t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  LOCKSTEP_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

LOCKSTEP_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, 1.595769122f * (x + 0.044715f * x * x * x));
    case Activation::relu2: return x < 0.0f ? Floats{} : x * x;
    case Activation::sigmoid: return times_sigmoid(splat(1), x);
    case Activation::swigluoai: x = x > kSwigluLimit ? splat(kSwigluLimit) : x; return times_sigmoid(x, 1.702f * x);
    default: return x;
  }
}

// What an activated gate multiplies.
inline Floats gated_factor(Activation activation, Floats up) {
  if (activation != Activation::swigluoai) return up;
  return (up > kSwigluLimit ? splat(kSwigluLimit) : up < -kSwigluLimit ? splat(-kSwigluLimit) : up) + 1.0f;
}

// cap * tanh(x / cap)
inline Floats softcapped(Floats x, float cap) { return cap - (2 * cap) / (1.0f + exp(x * (2 / cap))); }

void apply_gate(ThreadPool& pool, Output x, Input gate, Activation activation) {
  for_each_row(pool, x.count, 4 * x.width, [&](int64_t row) {
    for (int64_t start = 0; start < x.width; start += kLanes) {
      const int64_t room = x.width - start;
      const Floats gates = gate.width == 1 ? splat(*gate[row]) : load_up_to(gate[row] + start, room, 0);
      store_up_to(x[row] + start, room, load_up_to(x[row] + start, room, 0) * activate(activation, gates));
    }
  });
}

void softcap(ThreadPool& pool, Output x, float cap) {
  for_each_row(pool, x.count, 4 * x.width, [&](int64_t row) {
    for (int64_t start = 0; start < x.width; start += kLanes) {
      store_up_to(x[row] + start, x.width - start, softcapped(load_up_to(x[row] + start, x.width - start, 0), cap));
    }
  });
}
