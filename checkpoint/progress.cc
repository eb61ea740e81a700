#include "shardmesh/checkpoint/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

constexpr std::chrono::milliseconds kFirstFrame(500);
constexpr std::chrono::milliseconds kFramePeriod(100);

void replace_line(const char* text) noexcept {
  static_cast<void>(std::fprintf(stderr, "\r%s\x1b[K", text));
}

}  // namespace

void warn(const CheckpointOptions& options, const std::string& text) {
  options.on_warning ? options.on_warning(text) : fmt::print(stderr, "shardmesh: {}\n", text);
}

Progress::Progress(std::string_view label, std::int64_t total, const CheckpointOptions& options,
                   bool may_draw)
    : label_(label),
      total_(total),
      options_(options),
      draws_(may_draw && options.progress_bar && total > 0 && isatty(STDERR_FILENO) != 0 &&
             environment("TERM") != "dumb"),
      next_frame_(start_ + kFirstFrame) {}

Progress::~Progress() {
  if (drawn_) replace_line("");
}

void Progress::advance(std::int64_t bytes) {
  check_interrupt();
  if (bytes == 0) return;
  done_ += bytes;
  if (options_.on_progress) options_.on_progress(done_, total_);
  const Clock::time_point now = Clock::now();
  if (!draws_ || now < next_frame_) return;
  draw(std::chrono::duration<double>(now - start_).count());
  drawn_ = true;
  next_frame_ = now + kFramePeriod;
}

void Progress::draw(double seconds) const {
  constexpr std::int64_t kWidth = 20;
  const double speed = static_cast<double>(done_) / seconds;
  std::string line =
      fmt::format("{} [{:<{}}] {:3}% of {}, {}/s, {:.0f} s left", label_,
                  std::string(scale(done_, kWidth, total_), '#'), kWidth, scale(done_, 100, total_),
                  format_bytes(total_), format_bytes(std::llround(speed)),
                  static_cast<double>(total_ - done_) / speed);
  // A line that wraps cannot be redrawn.
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    line.resize(std::min<std::size_t>(line.size(), size.ws_col - 1));
  }
  replace_line(line.c_str());
}

}  // namespace shardmesh::checkpoint
