#include "shardmesh/runtime/profiler.h"

// The CUDA toolkit has this header, which needs no library: a profiler injects its own.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

#include <string>

namespace shardmesh {
namespace {

/// Null with no profiler.
nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("shardmesh");
  return handle;
}

}  // namespace

ProfilerRange::ProfilerRange(std::string_view name, std::string_view detail) {
  if (domain() == nullptr) return;
  std::string text(name);
  if (!detail.empty()) text.append(" ").append(detail);
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = text.c_str();
  nvtxDomainRangePushEx(domain(), &event);
}

ProfilerRange::~ProfilerRange() {
  if (domain() != nullptr) nvtxDomainRangePop(domain());
}

}  // namespace shardmesh

#else

shardmesh::ProfilerRange::ProfilerRange(std::string_view /*name*/, std::string_view /*detail*/) {}
shardmesh::ProfilerRange::~ProfilerRange() = default;

#endif
