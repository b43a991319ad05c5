// Helpers for calls of a few microseconds, which is less than it takes to wake a thread of XLA's.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

class Helpers {
  // After a task, a helper looks out for the next one for this long, and then sleeps.
  static constexpr auto PATIENCE = std::chrono::microseconds(200);
  std::mutex in_use, alarm;
  std::condition_variable wake;
  std::atomic<long> waiting{0}, unfinished{0}, asleep{0};  // tasks, tasks and helpers
  const std::function<void(long)>* task = nullptr;
  long hired = 0;

  bool take_one() {
    long left = waiting;
    while (left > 0 && !waiting.compare_exchange_weak(left, left - 1)) {}
    if (left > 0) (*task)(left), unfinished--;
    return left > 0;
  }

  void help() {
    for (auto since = std::chrono::steady_clock::now();;) {
      if (!take_one()) {
        std::this_thread::yield();
        if (std::chrono::steady_clock::now() - since < PATIENCE) continue;
        std::unique_lock lock(alarm);
        asleep++, wake.wait(lock), asleep--;
      }
      since = std::chrono::steady_clock::now();
    }
  }

 public:
  // `work(i)` for each i below `tasks`. The caller does whatever no helper has begun, so it never
  // waits for one that is asleep, or busy with another call.
  template <class Work>
  static void run(long tasks, long threads, Work work) {
    static Helpers& all = *new Helpers;  // never freed, as its threads outlive main
    std::unique_lock lock(all.in_use, std::defer_lock);
    threads = std::min(threads, tasks);
    if (threads < 2 || !lock.try_lock()) {
      for (long i = 0; i < tasks; i++) work(i);
      return;
    }
    for (; all.hired < threads - 1; all.hired++) std::thread([] { all.help(); }).detach();
    std::function<void(long)> function = std::ref(work);
    all.task = &function, all.unfinished = tasks - 1, all.waiting = tasks - 1;
    for (long i = all.hired - all.asleep; i < threads - 1; i++) all.wake.notify_one();
    work(0);
    while (all.take_one()) {}
    while (all.unfinished) std::this_thread::yield();
  }
};
