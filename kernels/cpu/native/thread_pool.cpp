#include "thread_pool.h"

#include <chrono>

namespace lockstep {
namespace {

// Longer than the gap between two operations of a step, far shorter than a step.
constexpr auto kSpinTime = std::chrono::microseconds(200);

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, const void* closure, Call call) {
  if (count <= 1 || size() == 1) {
    for (int64_t index = 0; index < count; ++index) call(closure, index);
    return;
  }
  closure_ = closure;
  call_ = call;
  unfinished_ = count;
  for (int thread = 0; thread < size(); ++thread) {
    Share& share = shares_[thread];
    const int64_t first = count * thread / size(), last = count * (thread + 1) / size();
    share.ticket_to_task = first - share.end_ticket;
    share.end_ticket += last - first;
  }
  ++job_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  await_others();
}

// One that is late has probably lost its core, and the system gives it ours only if we leave it idle.
void ThreadPool::await_others() {
  if (unfinished_ == 0) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (Backoff backoff; unfinished_ > 0; backoff.wait()) {
    if (std::chrono::steady_clock::now() > deadline) std::this_thread::sleep_for(kSpinTime / 4);
  }
}

void ThreadPool::drain(int thread) {
  int64_t finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    Share& share = shares_[(thread + offset) % size()];
    for (int64_t ticket = share.next_ticket; ticket < share.end_ticket;) {
      if (!share.next_ticket.compare_exchange_weak(ticket, ticket + 1)) continue;
      call_(closure_, ticket++ + share.ticket_to_task);
      ++finished;
    }
  }
  if (finished > 0) unfinished_ -= finished;
}

void ThreadPool::work(int thread) {
  for (int64_t job = job_; !closing_; job = job_) {
    drain(thread);
    await_job_after(job);
  }
}

void ThreadPool::await_job_after(int64_t job) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (Backoff backoff; job_ == job; backoff.wait()) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return job_ != job; });
    --sleepers_;
  }
}

}  // namespace lockstep
