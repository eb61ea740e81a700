#include <atomic>
#include <mutex>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/kernels/call/cuda/driver_api.h"
#include "shardmesh/kernels/call/driver.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::kernels {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) &&
              alignof(TensorMap) >= alignof(CUtensorMap));

const DriverApi& api() { return DriverApi::get(); }
CUstream handle(Stream stream) { return static_cast<CUstream>(stream.handle); }
CUdeviceptr address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

/// Makes a context current for a scope.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) : context_(context) {
    api().cuCtxGetCurrent(&previous_);
    if (previous_ != context_) api().cuCtxSetCurrent(context_);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != context_) api().cuCtxSetCurrent(previous_);
  }

 private:
  CUcontext context_;
  CUcontext previous_ = nullptr;
};

/// For a scope, lets this thread make calls that a stream capture would forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { api().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { api().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// The end of a stream's work when it is made.
class Event {
 public:
  explicit Event(Stream stream) {
    CUevent event = nullptr;
    api().check(api().cuEventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
    event_.reset(event);
    api().check(api().cuEventRecord(event, handle(stream)), "cuEventRecord");
  }

  void wait() const {
    CUresult status = CUDA_SUCCESS;
    wait_until([&] { return (status = api().cuEventQuery(event_.get())) != CUDA_ERROR_NOT_READY; });
    api().check(status, "queued work");
  }

  double seconds_since(const Event& start) const {
    wait();
    float milliseconds = 0;
    api().check(api().cuEventElapsedTime(&milliseconds, start.event_.get(), event_.get()),
                "cuEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  std::unique_ptr<CUevent_st, CUresult (*)(CUevent)> event_{nullptr, api().cuEventDestroy};
};

class CudaFunction final : public Function {
 public:
  CudaFunction(CUcontext context, CUmodule module) : context_(context), module_(module) {}
  CudaFunction(const CudaFunction&) = delete;
  CudaFunction& operator=(const CudaFunction&) = delete;
  ~CudaFunction() override {
    if (pinned_) return;
    const ContextScope scope(context_);
    if (launched_) api().cuCtxSynchronize();
    api().cuModuleUnload(module_);
  }

  void pin() override { pinned_ = true; }

  void find(const std::string& entry) {
    const CUresult status = api().cuModuleGetFunction(&function_, module_, entry.c_str());
    if (status == CUDA_ERROR_NOT_FOUND) {
      fail("launch: the code has no entry {}; check the name, and declare it extern \"C\"",
           quote(entry));
    }
    api().check(status, "cuModuleGetFunction");
    max_threads = attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    static_shared_bytes = attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    if (api().get_parameter == nullptr) return;
    std::vector<std::size_t> sizes;
    std::size_t offset = 0;
    std::size_t size = 0;
    CUresult last = CUDA_SUCCESS;
    while ((last = api().get_parameter(function_, sizes.size(), &offset, &size)) == CUDA_SUCCESS) {
      sizes.push_back(size);
    }
    if (last == CUDA_ERROR_INVALID_VALUE) parameter_bytes = std::move(sizes);
  }

  /// Opts in to what a launch needs beyond the defaults, the first time that one does.
  CUfunction ready_for(const Geometry& geometry, std::int64_t max_shared_bytes) {
    constexpr std::int64_t kDefaultShared = 49152;
    constexpr std::uint32_t kPortableCluster = 8;
    if (geometry.shared_bytes + static_shared_bytes > kDefaultShared && !large_shared_) {
      api().check(api().cuFuncSetCacheConfig(function_, CU_FUNC_CACHE_PREFER_SHARED),
                  "cuFuncSetCacheConfig");
      set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max_shared_bytes - static_shared_bytes);
      large_shared_ = true;
    }
    if (geometry.cluster > kPortableCluster && !large_clusters_) {
      set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
      large_clusters_ = true;
    }
    launched_.store(true, std::memory_order_relaxed);
    return function_;
  }

 private:
  int attribute(CUfunction_attribute which) const {
    int value = 0;
    api().check(api().cuFuncGetAttribute(&value, which, function_), "cuFuncGetAttribute");
    return value;
  }
  void set(CUfunction_attribute which, std::int64_t value) {
    api().check(api().cuFuncSetAttribute(function_, which, static_cast<int>(value)),
                "cuFuncSetAttribute");
  }

  CUcontext context_;
  CUmodule module_;
  CUfunction function_ = nullptr;
  std::atomic<bool> pinned_{false};
  std::atomic<bool> launched_{false};
  std::atomic<bool> large_shared_{false};
  std::atomic<bool> large_clusters_{false};
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int ordinal) {
    api().check(api().cuDeviceGet(&device_, ordinal), "cuDeviceGet");
    std::array<char, 256> name{};
    api().check(api().cuDeviceGetName(name.data(), name.size() - 1, device_), "cuDeviceGetName");
    const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    facts_ = {ordinal, name.data(), static_cast<std::uint32_t>(10 * major + minor),
              attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
              attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
  }

  const GpuFacts& facts() const override { return facts_; }

  std::unique_ptr<Function> load(const std::string& image, const std::string& entry) override {
    const ContextScope scope(context());
    const RelaxedCapture relaxed;
    std::string log(std::size_t{1} << 14, '\0');
    std::array options = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the size in a pointer.
    std::array<void*, 2> values = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
    CUmodule module = nullptr;
    const CUresult status = api().cuModuleLoadDataEx(&module, image.c_str(), options.size(),
                                                     options.data(), values.data());
    if (status == CUDA_ERROR_INVALID_PTX || status == CUDA_ERROR_INVALID_IMAGE ||
        status == CUDA_ERROR_UNSUPPORTED_PTX_VERSION || status == CUDA_ERROR_NO_BINARY_FOR_GPU ||
        status == CUDA_ERROR_INVALID_SOURCE ||
        status == CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND) {
      fail("launch: the code of {} does not load on {} (compute capability {}): {}\n{}",
           quote(entry), facts_.name, facts_.compute_capability, api().describe(status),
           log.c_str());
    }
    api().check(status, "cuModuleLoadDataEx");
    auto function = std::make_unique<CudaFunction>(context(), module);
    function->find(entry);
    return function;
  }

  void launch(Function& function, const Geometry& geometry, void** arguments,
              Stream stream) override {
    const ContextScope scope(context());
    std::array<CUlaunchAttribute, 2> cluster{};
    cluster[0].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster[0].value.clusterDim = {geometry.cluster, 1, 1};
    cluster[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
    cluster[1].value.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
    const CUlaunchConfig config{.gridDimX = geometry.blocks[0],
                                .gridDimY = geometry.blocks[1],
                                .gridDimZ = geometry.blocks[2],
                                .blockDimX = geometry.threads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = geometry.shared_bytes,
                                .hStream = handle(stream),
                                .attrs = cluster.data(),
                                .numAttrs = geometry.cluster == 1 ? 0U : 2U};
    CUfunction entry =
        static_cast<CudaFunction&>(function).ready_for(geometry, facts_.max_shared_bytes);
    api().check(api().cuLaunchKernelEx(&config, entry, arguments, nullptr), "cuLaunchKernelEx");
  }

  void encode(const TiledView& view, TensorMap& map) override {
    const ContextScope scope(context());
    constexpr std::array<cuuint32_t, TiledView::kMostDims> kEveryElement = {1, 1, 1, 1, 1};
    api().check(
        api().cuTensorMapEncodeTiled(
            reinterpret_cast<CUtensorMap*>(&map), static_cast<CUtensorMapDataType>(view.elem_type),
            view.rank, view.base, view.extents.data(), view.byte_strides.data(), view.box.data(),
            kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            static_cast<CUtensorMapSwizzle>(view.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            static_cast<CUtensorMapFloatOOBfill>(view.oob_fill)),
        "cuTensorMapEncodeTiled");
  }

  void* allocate(std::uint64_t bytes, Stream stream) override {
    const ContextScope scope(context());
    CUdeviceptr block = 0;
    api().check(api().cuMemAllocAsync(&block, bytes, handle(stream)), "cuMemAllocAsync");
    return reinterpret_cast<void*>(block);  // NOLINT(performance-no-int-to-ptr)
  }

  void free(void* block, Stream stream) noexcept override {
    const ContextScope scope(context_);
    api().cuMemFreeAsync(address(block), handle(stream));
  }

  void zero(void* data, std::uint64_t bytes, Stream stream) override {
    const ContextScope scope(context());
    api().check(api().cuMemsetD8Async(address(data), 0, bytes, handle(stream)), "cuMemsetD8Async");
  }

  void copy(void* to, const void* from, std::uint64_t bytes, Stream stream) override {
    const ContextScope scope(context());
    const RelaxedCapture relaxed;
    api().check(api().cuMemcpyAsync(address(to), address(from), bytes, handle(stream)),
                "cuMemcpyAsync");
    // An interrupt must not free host memory that the copy still uses.
    api().check(api().cuStreamSynchronize(handle(stream)), "cuStreamSynchronize");
  }

  bool capturing(Stream stream) override {
    if (handle(stream) == nullptr || handle(stream) == CU_STREAM_LEGACY) return false;
    const ContextScope scope(context());
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    api().check(api().cuStreamIsCapturing(handle(stream), &status), "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  double time(const std::function<void()>& work, Stream stream) override {
    const ContextScope scope(context());
    const RelaxedCapture relaxed;
    const Event start(stream);
    work();
    return Event(stream).seconds_since(start);
  }

 private:
  int attribute(CUdevice_attribute which) const {
    int value = 0;
    api().check(api().cuDeviceGetAttribute(&value, which, device_), "cuDeviceGetAttribute");
    return value;
  }

  /// Not made for `facts` alone. It is never released, since other libraries share it.
  CUcontext context() {
    CUcontext context = context_;
    if (context != nullptr) return context;
    api().check(api().cuDevicePrimaryCtxRetain(&context, device_), "cuDevicePrimaryCtxRetain");
    return context_ = context;
  }

  CUdevice device_ = 0;
  GpuFacts facts_;
  std::atomic<CUcontext> context_{nullptr};
};

}  // namespace

Driver& cuda_driver(int ordinal) {
  static std::array<std::atomic<Driver*>, kMostGpus> drivers;
  static std::mutex mutex;
  api();
  if (ordinal < 0 || ordinal >= std::min(gpu_support().num_gpus, kMostGpus)) {
    fail<Unavailable>("GPU {} is needed, but this process sees {}; check CUDA_VISIBLE_DEVICES",
                      ordinal, gpu_support().num_gpus);
  }
  if (Driver* started = drivers[ordinal]) return *started;
  const std::lock_guard lock(mutex);
  if (drivers[ordinal] == nullptr) drivers[ordinal] = new CudaDriver(ordinal);
  return *drivers[ordinal];
}

Driver& cuda_driver(Stream stream) {
  CUcontext context = nullptr;
  api().check(api().cuStreamGetCtx(handle(stream), &context), "cuStreamGetCtx");
  const ContextScope scope(context);
  CUdevice device = 0;
  api().check(api().cuCtxGetDevice(&device), "cuCtxGetDevice");
  return cuda_driver(device);
}

}  // namespace shardmesh::kernels
