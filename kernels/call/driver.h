#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/runtime/memory.h"

namespace shardmesh::kernels {

struct GpuFacts {
  int ordinal = 0;
  std::string name;
  std::uint32_t compute_capability = 0;
  std::int64_t multiprocessors = 0;
  std::int64_t max_shared_bytes = 0;  ///< For one block that opts in.
};

/// An entry loaded on one GPU. Destroying it waits for that GPU's work, and unloads it.
struct Function {
  virtual ~Function() = default;
  /// Keeps it loaded until the process ends, because a CUDA graph refers to it.
  virtual void pin() = 0;

  std::int64_t max_threads = 0;
  std::int64_t static_shared_bytes = 0;
  /// The size of each parameter, unless the driver is too old to tell.
  std::optional<std::vector<std::size_t>> parameter_bytes;
};

struct Geometry {
  std::array<std::uint32_t, 3> blocks;
  std::uint32_t threads;
  std::uint32_t cluster;  ///< Blocks along x.
  std::uint32_t shared_bytes;
};

/// The arguments of cuTensorMapEncodeTiled that vary. The lists are innermost first.
struct TiledView {
  static constexpr std::size_t kMostDims = 5;

  void* base = nullptr;
  std::uint32_t elem_type = 0;
  std::uint32_t swizzle = 0;
  std::uint32_t oob_fill = 0;
  std::uint32_t rank = 0;
  std::array<std::uint64_t, kMostDims> extents{};
  std::array<std::uint64_t, kMostDims> byte_strides{};  ///< Of all dimensions but the innermost.
  std::array<std::uint32_t, kMostDims> box{};
};

struct alignas(128) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

/// What launching needs of the CUDA driver, on one GPU's primary context. Threads may share it.
/// Failures throw DeviceError, unless a method says otherwise.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const GpuFacts& facts() const = 0;
  /// `image` is PTX or a cubin. Throws InvalidArgument, with the assembler's log, for a bad one.
  virtual std::unique_ptr<Function> load(const std::string& image, const std::string& entry) = 0;
  virtual void launch(Function& function, const Geometry& geometry, void** arguments,
                      Stream stream) = 0;
  virtual void encode(const TiledView& view, TensorMap& map) = 0;

  /// In stream order. Throws OutOfMemory.
  virtual void* allocate(std::uint64_t bytes, Stream stream) = 0;
  virtual void free(void* block, Stream stream) noexcept = 0;
  virtual void zero(void* data, std::uint64_t bytes, Stream stream) = 0;
  /// Between the host and the GPU, after the stream's work; done on return.
  virtual void copy(void* to, const void* from, std::uint64_t bytes, Stream stream) = 0;

  virtual bool capturing(Stream stream) = 0;
  /// The seconds that the GPU takes over what `work` queues.
  virtual double time(const std::function<void()>& work, Stream stream) = 0;
};

/// Lives until the process ends. Throws Unavailable, saying what is missing.
Driver& cuda_driver(int ordinal);
/// That of the GPU which a stream is on; for a default stream, of the thread's current GPU.
Driver& cuda_driver(Stream stream);

/// Memory for the work that a scope queues on one stream.
class StreamBlock {
 public:
  StreamBlock(Driver& driver, std::uint64_t bytes, Stream stream)
      : driver_(driver),
        stream_(stream),
        data_(bytes == 0 ? nullptr : driver.allocate(bytes, stream)) {}
  StreamBlock(const StreamBlock&) = delete;
  StreamBlock& operator=(const StreamBlock&) = delete;
  ~StreamBlock() {
    if (data_ != nullptr) driver_.free(data_, stream_);
  }

  void* data() const { return data_; }

 private:
  Driver& driver_;
  Stream stream_;
  void* data_;
};

}  // namespace shardmesh::kernels
