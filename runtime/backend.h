#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/core/error.h"
#include "shardmesh/plan/box_op.h"
#include "shardmesh/runtime/allocator.h"

namespace shardmesh {

/// The capture of a CUDA graph forbids the call for now. The GPU is sound.
class CaptureConflict : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// A point in a GPU's work.
class Marker {
 public:
  virtual ~Marker() = default;
  /// Throws DeviceError if the work failed.
  virtual bool reached() = 0;
};

/// The library's record of one stream. It outlives the stream: only `stream()`, `mark` and
/// `wait_for` need that to exist still. Threads may share it.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual AllocationStream stream() const = 0;
  /// Whether the stream is recording a CUDA graph, so that nothing runs yet.
  virtual bool capturing() const = 0;
  /// Notes the end of the work queued so far. The methods below refer to the latest mark.
  virtual void mark() = 0;
  /// Makes later work on this stream wait for that of `other`.
  virtual void wait_for(Queue& other) = 0;
  /// Whether the work is known to have ended, or failed.
  virtual bool idle() noexcept = 0;
  virtual std::unique_ptr<Marker> marker() = 0;
};

/// Null for the host, whose work is done when the call returns.
using QueuePtr = std::shared_ptr<Queue>;

/// Box ops in the form that a back end runs. Threads may share it.
class Program {
 public:
  virtual ~Program() = default;
  /// On a GPU, one kernel launch. It does nothing if it finds `*guard`, in that GPU's memory, set.
  virtual void run(std::span<void* const> bases, const QueuePtr& queue,
                   const std::uint32_t* guard) const = 0;
  void run(std::span<void* const> bases, const QueuePtr& queue) const {
    run(bases, queue, nullptr);
  }
  /// The host memory that it keeps. A GPU's keeps next to none.
  virtual std::int64_t host_bytes() const { return 0; }
};

/// How a program's later pointers relate to those that it is compiled with.
enum class Pointers : std::uint8_t {
  kSameAlignment,  ///< Equal modulo kVectorBytes.
  kFixed,          ///< The very same, so the program may embed them.
};
inline constexpr std::uintptr_t kVectorBytes = 16;

/// One memory and its processor. Threads may share it, and it lives until the process ends.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Straight from the system; null if it has too little.
  virtual void* allocate(std::int64_t bytes) = 0;
  virtual void free(void* block) noexcept = 0;

  virtual QueuePtr queue(Stream stream) = 0;
  /// A queue of the library's own, for work that overlaps that of `main`.
  virtual QueuePtr side_queue(const QueuePtr& main) = 0;
  /// The end of the library's work on every stream.
  virtual std::vector<std::unique_ptr<Marker>> own_work() = 0;
  /// The end of all the process's work, on streams unknown to the library too.
  virtual std::unique_ptr<Marker> all_work() = 0;

  /// `ops` are independent of each other.
  virtual std::unique_ptr<Program> compile(std::vector<BoxOp> ops, std::span<void* const> bases,
                                           Pointers pointers) = 0;
  /// Copies between this memory and the host's. Host memory is free to touch again only when the
  /// queue has finished.
  virtual void copy(void* to, const void* from, std::int64_t bytes, const QueuePtr& queue) = 0;
};

/// Throws Unavailable, saying what is missing, for a GPU that cannot be used.
Backend& backend(Memory memory);

/// Makes that check alone, and so creates no context.
void check_gpu(int ordinal);

/// The back ends that `backend` has started so far.
std::vector<Backend*> started_backends();

}  // namespace shardmesh
