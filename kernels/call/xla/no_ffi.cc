// Stands in for the FFI handlers in a build without jaxlib's headers.

#include "shardmesh/core/error.h"
#include "shardmesh/kernels/xla.h"

namespace shardmesh::kernels {

XlaHandlers xla_handlers() {
  throw Unavailable(
      "registrations: shardmesh was built without jaxlib's headers; build it again where jaxlib "
      "is installed (with pip, use --no-build-isolation), or use get_custom_call()");
}

}  // namespace shardmesh::kernels
