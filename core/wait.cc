#include "shardmesh/core/wait.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

namespace shardmesh {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

double Stopwatch::read(double slept) {
  constexpr double kLongestGap = 0.2;
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> gap = now - std::exchange(last_, now);
  return seconds_ += std::min(gap.count(), slept + kLongestGap);
}

void wait_until(const std::function<bool()>& done, std::chrono::microseconds longest_sleep) {
  using std::chrono::microseconds;
  constexpr microseconds kSpin(20);
  constexpr microseconds kYield(20'000);
  constexpr microseconds kInterruptPeriod(50'000);

  if (done()) return;
  const Clock::time_point start = Clock::now();
  Clock::time_point checked = start;
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (now - start > kYield) {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 256, longest_sleep));
    } else if (now - start > kSpin) {
      std::this_thread::yield();
    }
    if (now - checked > kInterruptPeriod) {
      checked = now;
      check_interrupt();
    }
  }
}

}  // namespace shardmesh
