#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/hash.h"
#include "shardmesh/sync/catalogue/extent.h"
#include "shardmesh/sync/protocol.pb.h"

namespace shardmesh::sync {

using wire::Catalogue;

/// Stands for a name in orders. `merge` refuses two names with the same.
inline std::uint64_t id_of(std::string_view name) { return Hasher().add_text(name).value(); }

inline Dims shape_of(const wire::Form& form) { return {form.shape().begin(), form.shape().end()}; }
/// Throws CommunicationError for a number that is no dtype.
DType dtype_of(std::int64_t number);

/// The index of a tensor's form, or -1.
int find_form(const Catalogue& catalogue, const std::string& name);

/// Throws CommunicationError unless all the indices of a catalogue from another process hold.
void check_catalogue(const Catalogue& catalogue);

/// The catalogue of all ranks. Throws InvalidArgument if they disagree on a shape or a dtype.
Catalogue merge(std::span<const Catalogue> ranks);

}  // namespace shardmesh::sync
