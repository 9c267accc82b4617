// Collectives between the ranks on one host, through a file that all of them map.
#pragma once

#include <atomic>
#include <vector>

#include "operations.h"

namespace lockstep {

// In each round a rank fills one of its two trays, waits for the others to fill theirs, and reads
// them. Trays alternate, so one wait a round is enough: nobody refills a tray before everyone has
// arrived at the round after it.
class Exchange {
 public:
  // Takes over `descriptor`.
  Exchange(int descriptor, int rank, int size, double timeout_s);
  Exchange(const Exchange&) = delete;
  ~Exchange();

  int size() const { return size_; }

  // Rank r holds the columns from edges[r] to edges[r + 1]. Afterwards each rank that `receives` holds them all.
  void all_gather(Output buffer, const std::vector<int64_t>& edges, bool receives);

  // Sums in the order of the ranks.
  void add(Output buffer);

 private:
  static constexpr int64_t kTrayFloats = 1 << 18;

  struct Station {
    alignas(64) std::atomic<int64_t> rounds_filled;
    alignas(64) float trays[2][kTrayFloats];
  };

  template <class Fill, class Read>
  void in_rounds(int64_t floats, const Fill& fill, const Read& read);
  void await(int rank) const;
  bool is_alive(int rank) const;

  const int descriptor_, rank_, size_;
  const double timeout_s_;
  Station* stations_;
  int64_t round_ = 0;
};

}  // namespace lockstep
