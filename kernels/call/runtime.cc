#include "shardmesh/kernels/call/runtime.h"

#include <forward_list>
#include <list>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call/checks.h"

namespace shardmesh::kernels {
namespace {

struct Shared {
  std::mutex mutex;
  std::shared_ptr<Runtime> runtime;

  static Shared& get() {
    static auto* const instance = new Shared;  // CUDA may be gone when statics are destroyed.
    return *instance;
  }
};

const std::string& image_for(const Code& code, const GpuFacts& gpu) {
  if (!code->cubin.empty() &&
      (code->compute_capability == gpu.compute_capability || code->ptx.empty())) {
    check_cubin(code);
    return code->cubin;
  }
  // The driver would read anything else as a binary, past its end if its header said so.
  if (code->ptx.find(".version") >= code->ptx.find('\0') || !is_utf8(code->ptx) ||
      code->ptx.starts_with('\x7f')) {
    fail("launch of {}: its code is not PTX, which is text with a .version; give the compiler's",
         quote(code->entry));
  }
  return code->ptx;
}

}  // namespace

void enqueue(const Runtime::Ready& ready) {
  const KernelCall& call = *ready.call;
  const Site& site = ready.site;
  Driver& driver = *site.driver;
  const bool runs = !call.has_empty_grid();

  // The driver copies each argument from where it lies: in the call, a buffer or `maps`.
  thread_local std::vector<void*> arguments;
  arguments.clear();
  const auto pass = [](const auto& value) {
    arguments.push_back(const_cast<void*>(static_cast<const void*>(&value)));
  };
  std::forward_list<TensorMap> maps;
  const BufferRef* buffer = site.buffers.data();
  for (const Parameter& parameter : call.parameters) {
    if (const auto* array = std::get_if<ArrayParameter>(&parameter)) {
      if (array->bytes_to_zero > 0) driver.zero(buffer->data, array->bytes_to_zero, site.stream);
      pass(buffer++->data);
    } else if (const auto* tma = std::get_if<TmaParameter>(&parameter)) {
      pass(maps.emplace_front());
      if (runs) driver.encode(tiled_view(*tma, buffer->data), maps.front());
      ++buffer;
    } else {
      std::visit(pass, parameter);
    }
  }
  if (!runs) return;

  const Kernel& kernel = call.kernel;
  const std::uint64_t bytes = scratch_bytes(call);
  const std::uint64_t align = std::max(kernel.global_scratch_align.value_or(1), 1U);
  const StreamBlock block(driver, bytes == 0 ? 0 : bytes + align - 1, site.stream);
  const std::uintptr_t global_scratch =
      (reinterpret_cast<std::uintptr_t>(block.data()) + align - 1) & ~(align - 1);
  const std::uintptr_t profile_scratch = 0;
  pass(global_scratch);
  pass(profile_scratch);
  driver.launch(*ready.function,
                {{call.grid[0] * kernel.num_ctas, call.grid[1], call.grid[2]},
                 32 * kernel.num_warps,
                 kernel.num_ctas,
                 kernel.shared_mem_bytes},
                arguments.data(), site.stream);
}

std::shared_ptr<Runtime> Runtime::shared() {
  Shared& shared = Shared::get();
  const std::lock_guard lock(shared.mutex);
  if (!shared.runtime) shared.runtime = std::make_shared<Runtime>();
  return shared.runtime;
}

std::shared_ptr<Function> Runtime::load(const KernelCall& call, const Site& site) {
  Driver& driver = *site.driver;
  check_gpu(call, driver.facts());
  FunctionKey key{&driver, call.kernel.code};
  if (auto found = functions_.find(key)) return *std::move(found);
  std::shared_ptr<Function> function =
      driver.load(image_for(key.code, driver.facts()), key.code->entry);
  // Unloading waits for the GPU, which would break a capture.
  return functions_.insert(std::move(key), std::move(function), !driver.capturing(site.stream));
}

Runtime::Ready Runtime::prepare_checked(const KernelCall& call, const Site& site) {
  if (call.has_empty_grid()) return {site, &call};
  Ready ready{site, &call, load(call, site)};
  check_function(call, *ready.function, site.driver->facts());
  return ready;
}

Runtime::Ready Runtime::prepare(const AnyCall& call, const Site& site) {
  if (const auto* plain = std::get_if<KernelCall>(&call)) {
    check_call(*plain, site.buffers);
    return prepare_checked(*plain, site);
  }
  const auto& tuned = std::get<AutotunedCall>(call);
  check_call(tuned, site.buffers);
  if (const KernelCall* best = winner(tuned, *site.driver)) return prepare_checked(*best, site);
  const std::vector<Ready> choices = candidates(tuned, site);
  if (choices.size() == 1 || choices[0].call->has_empty_grid()) return choices[0];
  if (site.driver->capturing(site.stream)) {
    fail("launch of {}: it cannot be tuned while its stream is capturing; launch it once before",
         quote(tuned.name));
  }
  return {.site = site, .tuned = &tuned};
}

void Runtime::run(const Ready& ready) {
  const Site& site = ready.site;
  if (ready.call == nullptr) {
    const KernelCall* best = winner(*ready.tuned, *site.driver);  // Of an equal shard, just now.
    return run(best != nullptr ? prepare_checked(*best, site) : tune(*ready.tuned, site));
  }
  if (ready.function && site.driver->capturing(site.stream)) ready.function->pin();
  enqueue(ready);
  if (ready.function) launches_.fetch_add(1, std::memory_order_relaxed);
}

void Runtime::warm_up(const AnyCall& call, const Site& site) {
  const AutotunedCall* tuned = prepare(call, site).tuned;
  if (tuned == nullptr) return;
  try {
    std::list<StreamBlock> blocks;
    std::vector<BufferRef> zeros;
    for (const BufferRef& buffer : site.buffers) {
      zeros.push_back(
          {blocks.emplace_back(*site.driver, buffer.bytes, site.stream).data(), buffer.bytes});
      if (buffer.bytes > 0) site.driver->zero(zeros.back().data, buffer.bytes, site.stream);
    }
    tune(*tuned, {site.driver, zeros, site.stream});
  } catch (const OutOfMemory&) {
    return;  // The first launch tunes, on its own buffers.
  }
}

RuntimeStats Runtime::stats() const {
  return {true, static_cast<std::int64_t>(functions_.size()), launches_, tunings_, compilations};
}

void launch(const AnyCall& call, std::span<const BufferRef> buffers, int gpu, Stream stream) {
  const Site site{&cuda_driver(gpu), buffers, stream};
  const std::shared_ptr<Runtime> runtime = Runtime::shared();
  runtime->run(runtime->prepare(call, site));
}

int get_compute_capability(int gpu) {
  return static_cast<int>(cuda_driver(gpu).facts().compute_capability);
}

RuntimeStats kernel_runtime_stats() {
  Shared& shared = Shared::get();
  const std::lock_guard lock(shared.mutex);
  return shared.runtime ? shared.runtime->stats() : RuntimeStats{};
}

void dispose_shared_kernel_runtime() {
  std::shared_ptr<Runtime> last;  // Destroyed after the lock is given up.
  const std::lock_guard lock(Shared::get().mutex);
  last.swap(Shared::get().runtime);
}

}  // namespace shardmesh::kernels
