// Work that measures what the processor could do at best. Each call returns how much it did.

template <int kProductsInLane, class Register, class Sums, Sums add(Register, Register, Sums)>
int64_t multiply_in_registers(ThreadPool& pool) {
  constexpr int64_t kSteps = 1 << 20;
  pool.for_each(pool.size(), [&](int64_t) {
    Sums sums[kAccumulators] = {};
    Register factor = {};
    for (int64_t step = 0; step < kSteps; ++step) {
      LOCKSTEP_UNROLL
      for (auto& sum : sums) {
        asm volatile("" : LOCKSTEP_IN_VECTOR_REGISTER(factor), LOCKSTEP_IN_VECTOR_REGISTER(sum));
        sum = add(factor, factor, sum);
      }
    }
  });
  return pool.size() * kSteps * kAccumulators * kLanes * kProductsInLane;
}

int64_t multiply_at_peak(ThreadPool& pool, Factors factors) {
  if (factors == Factors::bytes) return multiply_in_registers<4, Bytes, Integers, add_byte_products>(pool);
  if (factors == Factors::shorts) return multiply_in_registers<2, Integers, Integers, add_pair_products>(pool);
#ifdef LOCKSTEP_MULTIPLIES_BFLOAT16
  if (factors == Factors::bfloat16) return multiply_in_registers<2, Integers, Floats, add_product>(pool);
#endif
  return multiply_in_registers<1, Floats, Floats, add_product>(pool);
}

// Each thread touches every cache line of some rows, `streams` of them at a time.
int64_t read_at_peak(ThreadPool& pool, Input rows, int streams) {
  pool.for_each(rows.count / streams, [&](int64_t task) {
    for (int64_t column = 0; column < rows.width; column += kLineBytes / sizeof(float)) {
      for (int stream = 0; stream < streams; ++stream) (void)static_cast<const volatile float*>(rows[task * streams + stream])[column];
    }
  });
  return rows.count / streams * streams * rows.width * sizeof(float);
}
