#pragma once

#include <chrono>
#include <functional>

namespace shardmesh {

using Clock = std::chrono::steady_clock;

/// Polls until `done()`, which may also throw to end the wait. It spins at first, then yields, then
/// sleeps for a small share of the time already spent, up to `longest_sleep`.
void wait_until(const std::function<bool()>& done,
                std::chrono::microseconds longest_sleep = std::chrono::milliseconds(1));

/// Times a wait that polls. A gap between two readings counts for little, so a process that was
/// suspended does not wake to find its deadlines past.
class Stopwatch {
 public:
  /// Seconds so far. `slept` is how long the caller meant to be away since its last reading.
  double read(double slept = 0);

 private:
  Clock::time_point last_ = Clock::now();
  double seconds_ = 0;
};

/// Sets a function that every wait calls about 20 times a second. It throws to interrupt the wait;
/// the Python module uses it for Ctrl-C. Null removes it.
void set_interrupt_check(void (*check)());
/// Calls that function, for long work that does not wait.
void check_interrupt();

}  // namespace shardmesh
