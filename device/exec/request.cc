#include "shardmesh/device/exec/request.h"

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/tensor/overlap.h"

namespace shardmesh {
namespace {

void check_counts(std::string_view operation, std::size_t sources, std::size_t targets,
                  std::string_view noun) {
  if (sources != targets) {
    fail("{}: there are {} tensors and {} {}; give one for each", operation, sources, targets,
         noun);
  }
}

}  // namespace

std::vector<Request> requests_for_layouts(std::string_view operation, std::span<const End> sources,
                                          std::span<const Layout> layouts,
                                          std::optional<DType> dtype) {
  check_counts(operation, sources.size(), layouts.size(), "layouts");
  std::vector<Request> requests;
  requests.reserve(sources.size());
  for (std::size_t t = 0; t < sources.size(); ++t) {
    const End& source = sources[t];
    // A layout that does not fit is refused with the others' faults, when it is planned.
    const bool fits = !source.mosaic && layouts[t].rank() == std::ssize(source.shape());
    requests.push_back({source,
                        {},
                        fits ? layouts[t].resolve_matches(source.tensors[0].layout()) : layouts[t],
                        dtype.value_or(source.dtype())});
  }
  return requests;
}

std::vector<Request> requests_for_destinations(std::string_view operation,
                                               std::span<const End> sources,
                                               std::span<const End> destinations,
                                               std::optional<DType> dtype) {
  check_counts(operation, sources.size(), destinations.size(), "destinations");
  std::vector<Request> requests;
  requests.reserve(sources.size());
  for (std::size_t t = 0; t < sources.size(); ++t) {
    const End& out = destinations[t];
    for_tensor(t, sources.size(), [&] {
      check_same_shape(operation, sources[t], out);
      if (dtype && !out.quantized.empty())
        fail("{}: dtype is {}, but the destination is quantised; leave dtype out", operation,
             name(*dtype));
      if (dtype && *dtype != out.dtype()) {
        fail("{}: dtype is {}, but the destination holds {}; leave dtype out", operation,
             name(*dtype), name(out.dtype()));
      }
    });
    requests.push_back({sources[t], out, out.tensors[0].layout(), out.dtype()});
  }
  check_destinations(operation, sources, destinations);
  return requests;
}

void check_same_shape(std::string_view operation, const End& source, const End& destination) {
  if (destination.shape() != source.shape()) {
    fail("{}: the source has shape {}, but its destination has shape {}; make them equal",
         operation, to_string(source.shape()), to_string(destination.shape()));
  }
}

}  // namespace shardmesh
