#include "shardmesh/collectives/direct/in_place.h"

#include <sys/uio.h>

#include <climits>
#include <vector>

// NOLINTBEGIN(performance-no-int-to-ptr): the addresses are another process's.
namespace shardmesh::direct {
namespace {

/// Gathers runs, and reads them with as few system calls as the kernel allows.
class Reader {
 public:
  explicit Reader(pid_t pid) : pid_(pid) {}

  bool add(std::int64_t from, std::int64_t to, std::size_t bytes) {
    append(remote_, from, bytes);
    append(local_, to, bytes);
    bytes_ += static_cast<ssize_t>(bytes);
    return std::max(remote_.size(), local_.size()) < IOV_MAX || flush();
  }

  bool flush() {
    const bool whole = bytes_ == 0 || process_vm_readv(pid_, local_.data(), local_.size(),
                                                       remote_.data(), remote_.size(), 0) == bytes_;
    remote_.clear();
    local_.clear();
    bytes_ = 0;
    return whole;
  }

 private:
  static void append(std::vector<iovec>& runs, std::int64_t address, std::size_t bytes) {
    auto* start = reinterpret_cast<char*>(address);
    if (!runs.empty() && static_cast<char*>(runs.back().iov_base) + runs.back().iov_len == start) {
      runs.back().iov_len += bytes;
    } else {
      runs.push_back({start, bytes});
    }
  }

  pid_t pid_;
  std::vector<iovec> remote_;
  std::vector<iovec> local_;
  ssize_t bytes_ = 0;
};

}  // namespace

bool can_read(pid_t pid, std::uintptr_t address) {
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{reinterpret_cast<void*>(address), 1};
  return pid > 0 && process_vm_readv(pid, &local, 1, &remote, 1, 0) == 1;
}

std::int64_t run_bytes(const Dims& extent, const Dims& strides, DType dtype) {
  std::int64_t bytes = size_of(dtype);
  for (std::size_t d = extent.size(); d > 0 && (extent[d - 1] == 1 || strides[d - 1] == bytes);) {
    bytes *= extent[--d];
  }
  return bytes;
}

bool read_in_place(pid_t pid, const BoxOp& copy, Range part) {
  std::vector<BoxOp> boxes;
  append_part(copy, part, boxes);
  Reader reader(pid);
  for (const BoxOp& box : boxes) {
    const Operand& from = box.sources[0];
    const Operand& to = box.destinations[0];
    const bool by_rows = box.has_dense_rows();
    const std::int64_t run = by_rows ? box.extent.back() : 1;
    for (std::int64_t i = 0, runs = num_elements(box.extent) / run; i < runs; ++i) {
      std::int64_t source = from.address.offset;
      std::int64_t destination = to.address.offset;
      for (std::int64_t d = std::ssize(box.extent) - (by_rows ? 2 : 1), rest = i; d >= 0; --d) {
        source += rest % box.extent[d] * from.strides[d];
        destination += rest % box.extent[d] * to.strides[d];
        rest /= box.extent[d];
      }
      if (!reader.add(source, destination, run * size_of(box.to))) return false;
    }
  }
  return reader.flush();
}

}  // namespace shardmesh::direct
// NOLINTEND(performance-no-int-to-ptr)
