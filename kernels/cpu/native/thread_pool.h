// Threads that stay warm through a step and sleep between steps.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep {

// Spins briefly, then offers the core to whoever is queued for it.
class Backoff {
 public:
  void wait() {
    if (++spins_ > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does not pause at all on most cores
#endif
  }

 private:
  int64_t spins_ = 0;
};

// A job ends when its tasks are done, not when every thread has turned up: a thread that lost its
// core to the HTTP server delays nobody unless it holds a task. One caller at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls task(0) to task(count - 1). Each thread walks its own contiguous share first, which
  // keeps its memory stream sequential, and then helps with the others.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run(count, &task, [](const void* closure, int64_t index) {
      (*static_cast<const Task*>(closure))(index);
    });
  }

 private:
  using Call = void (*)(const void* closure, int64_t index);

  // Tickets only ever grow, so a claim made on a stale reading fails instead of taking a task twice.
  struct alignas(64) Share {
    std::atomic<int64_t> next_ticket{0}, end_ticket{0};
    int64_t ticket_to_task = 0;
  };

  void run(int64_t count, const void* closure, Call call);
  void drain(int thread);
  void await_others();
  void work(int thread);
  void await_job_after(int64_t job);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int64_t> job_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace lockstep
