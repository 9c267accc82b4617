// The MLP's activation functions.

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

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, 1.595769122f * (x + 0.044715f * x * x * x));
    default: return x;
  }
}
