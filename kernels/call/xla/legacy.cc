#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "shardmesh/kernels/call/xla/opaque.h"
#include "shardmesh/kernels/xla.h"

namespace shardmesh::kernels {
namespace {

void set_failure(void* status, const char* message) {
  using Setter = void (*)(void*, const char*, std::size_t);
  if (void* setter = dlsym(RTLD_DEFAULT, "XlaCustomCallStatusSetFailure")) {
    reinterpret_cast<Setter>(setter)(status, message, std::strlen(message));
  } else {
    // jaxlib exports no setter: each of its modules links a copy, for a status of this type.
    *static_cast<std::optional<std::string>*>(status) = message;
  }
}

}  // namespace

void xla_custom_call(void* stream, void** buffers, const char* opaque, std::size_t opaque_bytes,
                     void* status) noexcept {
  try {
    const std::shared_ptr<Runtime> runtime = Runtime::shared();
    const std::shared_ptr<const AnyCall> call = call_in(*runtime, {opaque, opaque_bytes});
    // This interface tells neither how many buffers there are nor their sizes.
    std::ptrdiff_t count = 0;
    for_each_candidate(*call, [&](const KernelCall& each) {
      const auto& parameters = each.parameters;
      count = std::max(count, std::count_if(parameters.begin(), parameters.end(), takes_buffer));
    });
    std::vector<BufferRef> refs(count);
    for (std::ptrdiff_t i = 0; i < count; ++i) refs[i].data = buffers[i];
    runtime->run(runtime->prepare(*call, {&cuda_driver(Stream{stream}), refs, {stream}}));
  } catch (const std::exception& error) {
    set_failure(status, error.what());
  }
}

}  // namespace shardmesh::kernels
