#include "shardmesh/core/reserve.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace shardmesh {

void map_ahead(void* start, std::size_t bytes) {
  constexpr std::size_t kWorthACall = std::size_t{64} << 10;
  if (bytes < kWorthACall) return;
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(start) % getpagesize();
  madvise(static_cast<char*>(start) - into_page, into_page + bytes, MADV_POPULATE_WRITE);
}

}  // namespace shardmesh
