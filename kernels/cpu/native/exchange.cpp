#include "exchange.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>
#include <system_error>

namespace lockstep {
namespace {

// A rank keeps a lock on the byte with its number. The system drops it when the rank dies.
struct flock lock_of(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "shared memory");
}

// Visits, a row at a time, elements `start` to `end` of some columns, counted across the rows.
template <class Visit>
void each_stretch(Output buffer, int64_t first_column, int64_t width, int64_t start, int64_t end,
                  const Visit& visit) {
  end = std::min(end, buffer.count * width);
  for (int64_t at = start; at < end;) {
    const int64_t length = std::min(end - at, width - at % width);
    visit(buffer[at / width] + first_column + at % width, at - start, length);
    at += length;
  }
}

}  // namespace

Exchange::Exchange(int descriptor, int rank, int size, double timeout_s)
    : descriptor_(descriptor), rank_(rank), size_(size), timeout_s_(timeout_s) {
  struct flock lock = lock_of(rank);
  check(ftruncate(descriptor, size * sizeof(Station)) == 0 && fcntl(descriptor, F_SETLK, &lock) == 0);
  void* memory = mmap(nullptr, size * sizeof(Station), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  check(memory != MAP_FAILED);
  stations_ = static_cast<Station*>(memory);
}

Exchange::~Exchange() {
  munmap(stations_, size_ * sizeof(Station));
  close(descriptor_);
}

void Exchange::all_gather(Output buffer, const std::vector<int64_t>& edges, bool receives) {
  int64_t widest = 0;
  for (int rank = 0; rank < size_; ++rank) widest = std::max(widest, edges[rank + 1] - edges[rank]);
  const auto share_of = [&](int rank, int64_t start, const auto& visit) {
    each_stretch(buffer, edges[rank], edges[rank + 1] - edges[rank], start, start + kTrayFloats, visit);
  };
  in_rounds(
      buffer.count * widest,
      [&](int64_t start, float* tray) {
        share_of(rank_, start, [&](float* values, int64_t at, int64_t length) {
          std::memcpy(tray + at, values, length * sizeof(float));
        });
      },
      [&](int64_t start, const float* tray, int rank) {
        if (rank == rank_ || !receives) return;
        share_of(rank, start, [&](float* values, int64_t at, int64_t length) {
          std::memcpy(values, tray + at, length * sizeof(float));
        });
      });
}

void Exchange::add(Output buffer) {
  const auto all_of = [&](int64_t start, const auto& visit) {
    each_stretch(buffer, 0, buffer.width, start, start + kTrayFloats, visit);
  };
  in_rounds(
      buffer.count * buffer.width,
      [&](int64_t start, float* tray) {
        all_of(start, [&](float* values, int64_t at, int64_t length) { std::copy_n(values, length, tray + at); });
      },
      [&](int64_t start, const float* tray, int rank) {
        all_of(start, [&](float* values, int64_t at, int64_t length) {
          for (int64_t i = 0; i < length; ++i) values[i] = rank == 0 ? tray[at + i] : values[i] + tray[at + i];
        });
      });
}

template <class Fill, class Read>
void Exchange::in_rounds(int64_t floats, const Fill& fill, const Read& read) {
  for (int64_t start = 0; start < floats; start += kTrayFloats) {
    const int tray = ++round_ % 2;
    fill(start, stations_[rank_].trays[tray]);
    stations_[rank_].rounds_filled = round_;
    for (int rank = 0; rank < size_; ++rank) {
      await(rank);
      read(start, stations_[rank].trays[tray], rank);
    }
  }
}

void Exchange::await(int rank) const {
  using namespace std::chrono;
  const auto has_arrived = [&] { return stations_[rank].rounds_filled >= round_; };
  const auto start = steady_clock::now();
  for (Backoff backoff; !has_arrived(); backoff.wait()) {
    const duration<double> waited = steady_clock::now() - start;
    if (waited < 2ms) continue;
    std::this_thread::sleep_for(50us);
    if (waited.count() > timeout_s_) throw std::runtime_error("rank " + std::to_string(rank) + " has hung");
    if (!is_alive(rank) && !has_arrived()) throw std::runtime_error("rank " + std::to_string(rank) + " has died");
  }
}

bool Exchange::is_alive(int rank) const {
  struct flock lock = lock_of(rank);
  check(fcntl(descriptor_, F_GETLK, &lock) == 0);
  return lock.l_type != F_UNLCK;
}

}  // namespace lockstep
