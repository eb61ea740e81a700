#include <cuda.h>

#include <bit>
#include <vector>

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"
#include "shardmesh/runtime/cuda/gate_kernel.h"
#include "shardmesh/runtime/sharing.h"

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses are integers.
namespace shardmesh {
namespace cuda {
namespace {

// clang-format off
#define SHARDMESH_SHARING_FUNCTIONS(X) \
  X(GetErrorString) X(MemAddressFree) X(MemAddressReserve) X(MemExportToShareableHandle) \
  X(MemImportFromShareableHandle) X(MemMap) X(MemRelease) X(MemRetainAllocationHandle) \
  X(MemSetAccess) X(MemUnmap) X(PointerGetAttributes) X(StreamBatchMemOp_v2)
// clang-format on

struct SharingApi {
  static const SharingApi& get() {
    static const SharingApi instance;
    return instance;
  }

  SharingApi() {
#define SHARDMESH_LOAD(name) driver_library().load(name, "cu" #name);
    SHARDMESH_SHARING_FUNCTIONS(SHARDMESH_LOAD)
#undef SHARDMESH_LOAD
  }

  void check(CUresult status, const char* call) const {
    if (status == CUDA_SUCCESS) return;
    const char* text = "an unknown error";
    GetErrorString(status, &text);
    fail<DeviceError>("CUDA failed in {}: {}", call, text);
  }

#define SHARDMESH_DECLARE(name) decltype(&cu##name) name = nullptr;  // NOLINT(*-parentheses)
  SHARDMESH_SHARING_FUNCTIONS(SHARDMESH_DECLARE)
#undef SHARDMESH_DECLARE
};

/// None of this is work on a stream, so it may happen while a graph is being captured.
struct Scope {
  explicit Scope(int ordinal) : device(ordinal) {}

  DeviceScope device;
  OutsideCapture outside;
};

class CudaSharing final : public GpuSharing {
 public:
  explicit CudaSharing(int ordinal) : ordinal_(ordinal) {
    const Scope scope(ordinal_);
    check(load_gate(), "loading a kernel");
  }

  Allocation find(std::uintptr_t address) const override {
    Allocation found;
    int whole = 0;
    std::uint64_t handle_types = 0;
    std::array names = {
        CU_POINTER_ATTRIBUTE_BUFFER_ID,           CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE,        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,          CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES};
    std::uintptr_t pool = 0;
    std::array<void*, names.size()> values = {&found.id,          &found.start,       &found.bytes,
                                              &found.range_start, &found.range_bytes, &whole,
                                              &handle_types};
    if (driver_.PointerGetAttributes(names.size(), names.data(), values.data(), address) != 0) {
      return {};
    }
    if (whole != 0) {
      // Small allocations share a mapping, but each has a handle of its own.
      return {Allocation::Kind::kWhole, found.id, found.range_start, found.range_bytes};
    }
    if ((handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0) return found;
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    void* value = &pool;
    driver_.PointerGetAttributes(1, &name, &value, address);
    if (pool == 0) found.kind = Allocation::Kind::kPiece;
    return found;
  }

  std::optional<Handle> export_whole(const Allocation& whole) const override {
    const Scope scope(ordinal_);
    cudaIpcMemHandle_t handle{};
    if (cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(whole.start)) == cudaSuccess) {
      return std::bit_cast<Handle>(handle);
    }
    cudaGetLastError();
    return std::nullopt;
  }

  int export_piece(const Allocation& piece) const override {
    const Scope scope(ordinal_);
    CUmemGenericAllocationHandle handle = 0;
    driver_.check(driver_.MemRetainAllocationHandle(&handle, reinterpret_cast<void*>(piece.start)),
                  "cuMemRetainAllocationHandle");
    int descriptor = -1;
    const CUresult status = driver_.MemExportToShareableHandle(
        &descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    driver_.MemRelease(handle);
    driver_.check(status, "cuMemExportToShareableHandle");
    return descriptor;
  }

  std::shared_ptr<char> open_whole(const Handle& handle) const override {
    const Scope scope(ordinal_);
    void* start = nullptr;
    check(cudaIpcOpenMemHandle(&start, std::bit_cast<cudaIpcMemHandle_t>(handle),
                               cudaIpcMemLazyEnablePeerAccess),
          "cudaIpcOpenMemHandle");
    return undone_by(start, cudaIpcCloseMemHandle);
  }

  std::shared_ptr<char> reserve(std::int64_t bytes) const override {
    const Scope scope(ordinal_);
    CUdeviceptr start = 0;
    driver_.check(driver_.MemAddressReserve(&start, bytes, 0, 0, 0), "cuMemAddressReserve");
    return undone_by(reinterpret_cast<void*>(start),
                     [=](void*) { SharingApi::get().MemAddressFree(start, bytes); });
  }

  std::shared_ptr<char> open_piece(int descriptor, char* at, std::int64_t bytes) const override {
    const Scope scope(ordinal_);
    const auto start = reinterpret_cast<CUdeviceptr>(at);
    CUmemGenericAllocationHandle handle = 0;
    driver_.check(driver_.MemImportFromShareableHandle(
                      &handle, reinterpret_cast<void*>(std::intptr_t{descriptor}),
                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                  "cuMemImportFromShareableHandle");
    const CUresult status = driver_.MemMap(start, bytes, 0, handle, 0);
    driver_.MemRelease(handle);  // The mapping keeps the memory.
    driver_.check(status, "cuMemMap");
    auto mapping = undone_by(at, [=](void*) { SharingApi::get().MemUnmap(start, bytes); });
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, ordinal_},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver_.check(driver_.MemSetAccess(start, bytes, &access, 1), "cuMemSetAccess");
    return mapping;
  }

  void reach(int other_gpu) const override {
    if (other_gpu == ordinal_) return;
    const Scope scope(ordinal_);
    const cudaError_t status = cudaDeviceEnablePeerAccess(other_gpu, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "cudaDeviceEnablePeerAccess");
    cudaGetLastError();
  }

  std::shared_ptr<char> expose(void* host, std::int64_t bytes) const override {
    const Scope scope(ordinal_);
    check(cudaHostRegister(host, bytes, cudaHostRegisterMapped), "cudaHostRegister");
    auto registration = undone_by(host, cudaHostUnregister);
    void* seen = nullptr;
    check(cudaHostGetDevicePointer(&seen, host, 0), "cudaHostGetDevicePointer");
    return {std::move(registration), static_cast<char*>(seen)};
  }

  void queue_flags(std::span<const FlagOp> ops, const QueuePtr& queue) const override {
    std::vector<CUstreamBatchMemOpParams> batch(ops.size());
    for (std::size_t i = 0; i < ops.size(); ++i) {
      const auto address = reinterpret_cast<CUdeviceptr>(ops[i].flag);
      if (ops[i].kind == FlagOp::Kind::kWrite) {
        batch[i].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        batch[i].writeValue.address = address;
        batch[i].writeValue.value = ops[i].value;
      } else {
        batch[i].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
        batch[i].waitValue.address = address;
        batch[i].waitValue.value64 = ops[i].value;
        batch[i].waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
      }
    }
    const DeviceScope scope(ordinal_);
    driver_.check(driver_.StreamBatchMemOp_v2(stream_of(queue), batch.size(), batch.data(), 0),
                  "cuStreamBatchMemOp");
  }

  void gate(std::span<const GateFlags> peers, std::uint32_t* guard,
            const QueuePtr& queue) const override {
    const DeviceScope scope(ordinal_);
    check(launch_gate(peers, guard, stream_of(queue)), "the launch of the gate kernel");
  }

  std::uint32_t* new_guard() override {
    constexpr std::size_t kInBlock = 4096;
    if (num_guards_ % kInBlock == 0) {
      const Scope scope(ordinal_);
      void* block = nullptr;
      constexpr std::size_t kBytes = kInBlock * sizeof(std::uint32_t);
      check(cudaMalloc(&block, kBytes), "cudaMalloc");
      guards_.push_back(undone_by(block, cudaFree));
      const auto own = CudaQueue::create(ordinal_);
      check(cudaMemsetAsync(block, 0, kBytes, own->handle()), "cudaMemsetAsync");
      check(cudaStreamSynchronize(own->handle()), "cudaStreamSynchronize");
    }
    return reinterpret_cast<std::uint32_t*>(guards_.back().get()) + num_guards_++ % kInBlock;
  }

 private:
  template <class Undo>
  std::shared_ptr<char> undone_by(void* start, Undo undo) const {
    return {static_cast<char*>(start), [ordinal = ordinal_, undo](char* same) {
              const Scope scope(ordinal);
              undo(same);
              cudaGetLastError();
            }};
  }

  const SharingApi& driver_ = SharingApi::get();
  int ordinal_;
  std::vector<std::shared_ptr<char>> guards_;
  std::size_t num_guards_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<GpuSharing> make_gpu_sharing(int ordinal) {
  backend(Memory::gpu(ordinal));
  return std::make_unique<cuda::CudaSharing>(ordinal);
}

}  // namespace shardmesh
// NOLINTEND(performance-no-int-to-ptr)
