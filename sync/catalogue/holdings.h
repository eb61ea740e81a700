#pragma once

#include <span>
#include <string>
#include <vector>

#include "shardmesh/plan/region.h"
#include "shardmesh/runtime/memory.h"
#include "shardmesh/sync/catalogue/catalogue.h"
#include "shardmesh/sync/sync.h"

namespace shardmesh::sync {

/// Strided elements in one memory.
struct Span {
  Dims sizes;
  Dims strides;  ///< In bytes.
  char* data;
  DType dtype;
};

/// A box of a named tensor, and where its elements are.
struct Piece {
  Extent extent;
  Dims strides;  ///< In bytes.
  char* data;
  DType dtype;
  Memory memory;

  Span span_of(const Extent& inner) const;
  bool operator==(const Piece&) const = default;
};

/// What a process has, or wants, of one tensor. It owns no memory.
struct Holding {
  std::string name;
  Dims shape;
  DType dtype;  ///< As it is published, or wanted.
  std::vector<Piece> pieces;
};

/// Appends the pieces of `part` that lie in an array at `data`. `placed` pairs the elements of the
/// part's tensor number `tensor` with their offsets in that array.
void append_pieces(const Part& part, std::size_t tensor, const Regions& placed, char* data,
                   DType dtype, Memory memory, std::vector<Piece>& out);

/// The pieces of a plain part in this process's components. Throws InvalidArgument.
std::vector<Piece> pieces_of(const Part& part);

/// The pieces for a part's constants, which are its own to keep alive.
std::vector<Piece> constants_of(const Part& part);

/// Describes holdings with ascending, distinct names. `shelf` lacks only the facts of a memory.
Catalogue catalogue_of(std::span<const Holding> holdings, const wire::Shelf& shelf);

/// `shelf`, with the facts of `memory`.
wire::Shelf shelf_in(Memory memory, wire::Shelf shelf);
Memory memory_of(const wire::Shelf& shelf);

/// Runs `work`, and puts the tensor's name in an InvalidArgument.
void for_name(std::string_view operation, std::string_view name, const std::function<void()>& work);

}  // namespace shardmesh::sync
