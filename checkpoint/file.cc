#include "shardmesh/checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/fresh_path.h"
#include "shardmesh/core/hash.h"

namespace shardmesh::checkpoint {
namespace {

/// Repeats a system call for as long as signals interrupt it.
template <class Call>
auto retry(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

struct stat status_of(int descriptor, const std::string& path) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) fail_with_errno("read", path);
  return status;
}

}  // namespace

void fail_with_errno(std::string_view verb, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  fail<CheckpointError>("cannot {} {}: {}", verb, quote_path(path), cause);
}

File::File(std::string path, int flags)
    : path_(std::move(path)),
      descriptor_(retry([&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); })) {
  if (descriptor_ < 0) fail_with_errno((flags & O_CREAT) != 0 ? "create" : "read", path_);
}

File File::open(const std::string& path) {
  refresh_path(path);                      // Another machine may have written it.
  File file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for a writer.
  if (!S_ISREG(status_of(file.descriptor_, path).st_mode)) {
    fail<CheckpointError>("cannot read {}: it is not a regular file", quote_path(path));
  }
  fcntl(file.descriptor_, F_SETFL, 0);
  return file;
}

File File::create(const std::string& path) { return {path, O_WRONLY | O_CREAT | O_EXCL}; }

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::int64_t File::size() const { return status_of(descriptor_, path_).st_size; }

std::uint64_t File::stamp() const {
  const struct stat status = status_of(descriptor_, path_);
  Hasher hasher;
  hasher.add(status.st_ino).add(status.st_size);
  return hasher.add(status.st_mtim.tv_sec).add(status.st_mtim.tv_nsec).value();
}

void File::read(Range bytes, char* to) const {
  while (!bytes.empty()) {
    const ssize_t count = retry([&] { return pread(descriptor_, to, bytes.size(), bytes.start); });
    if (count < 0) fail_with_errno("read", path_);
    if (count == 0) {
      fail<CheckpointError>("{} is truncated: it ends before byte {}", quote_path(path_),
                            bytes.stop);
    }
    to += count;
    bytes.start += count;
  }
}

std::string File::read(Range bytes) const {
  std::string content(bytes.size(), '\0');
  read(bytes, content.data());
  return content;
}

void File::reserve(std::int64_t bytes) const {
  if (retry([&] { return fallocate(descriptor_, 0, 0, bytes); }) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) fail_with_errno("write", path_);
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  const Range written{offset, offset + std::ssize(bytes)};
  while (!bytes.empty()) {
    const ssize_t count =
        retry([&] { return pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
    if (count == 0) errno = ENOSPC;
    if (count <= 0) fail_with_errno("write", path_);
    offset += count;
    bytes.remove_prefix(count);
  }
  // Only whole megabytes: a neighbour may still add to the pages at either end.
  constexpr std::int64_t kUnit = 1 << 20;
  const Range whole{round_up(written.start, kUnit), written.stop / kUnit * kUnit};
  if (!whole.empty())
    sync_file_range(descriptor_, whole.start, whole.size(), SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  if (retry([&] { return fsync(descriptor_); }) != 0) fail_with_errno("write", path_);
}

}  // namespace shardmesh::checkpoint
