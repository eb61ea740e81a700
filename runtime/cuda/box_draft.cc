#include "shardmesh/runtime/cuda/box_draft.h"

#include <algorithm>

namespace shardmesh::box {
namespace {

/// Room for a few rows more than a tile of the other paths, since whole rows seldom fill it.
constexpr std::int64_t kShiftedTileBytes = std::int64_t{20} << 10;

/// Makes `dim` the last dimension but one.
void make_rows(BoxOp& op, std::size_t dim) {
  const std::size_t rows = op.extent.size() - 2;
  std::swap(op.extent[dim], op.extent[rows]);
  op.for_each_operand([&](Operand& o) { std::swap(o.strides[dim], o.strides[rows]); });
}

std::int64_t row_stride(const Operand& operand) { return operand.strides.end()[-2]; }

/// An odd number of vectors, so that eight such steps meet all of shared memory's banks.
std::int64_t staggered(std::int64_t bytes) { return round_up(bytes, kVector) | kVector; }

/// Has every destination written from one image.
void add_destinations(Draft& draft, Image image) {
  for (const Operand& destination : draft.op.destinations) {
    image.global_pitch = static_cast<std::int32_t>(row_stride(destination));
    draft.images.push_back(image);
  }
}

}  // namespace

void Draft::cut(std::size_t dim, std::int64_t step) {
  const std::size_t d = op.extent.size() - 1 - dim;
  lengths.at(dim) = op.extent[d];
  steps.at(dim) = step;
  op.extent[d] = ceil_div(op.extent[d], step);
  op.for_each_operand([&](Operand& operand) { operand.strides[d] *= step; });
}

Image Draft::add_image(std::int64_t rows, std::int64_t width, std::int64_t pitch,
                       std::int64_t global_pitch) {
  const Image image{static_cast<std::uint32_t>(shared_bytes), static_cast<std::uint32_t>(pitch),
                    static_cast<std::uint32_t>(width), static_cast<std::int32_t>(global_pitch)};
  shared_bytes += staggered(kVector - 1 + (rows - 1) * pitch + width);
  return image;
}

std::int64_t image_pitch(std::int64_t width, std::int64_t global_pitch) {
  if (global_pitch == width) return width;
  const std::int64_t least = width + kVector - 1;
  return least + ((global_pitch - least) & (kVector - 1));
}

std::int64_t even_step(std::int64_t length, std::int64_t most) {
  return ceil_div(length, ceil_div(length, most));
}

Draft shifted_draft(BoxOp op) {
  const bool casts = op.from != op.to;
  if (!casts) {
    op.extent.back() *= size_of(op.to);
    op.for_each_operand([](Operand& operand) { operand.strides.back() = 1; });
  }
  if (op.extent.size() == 1) {
    op.extent.insert(op.extent.begin(), 1);
    op.for_each_operand([](Operand& o) { o.strides.insert(o.strides.begin(), 0); });
  }
  const std::int64_t read = op.sources[0].strides.back();
  const std::int64_t written = op.destinations[0].strides.back();
  const std::int64_t tile = casts ? 2 * kTileBytes / (read + written) : kShiftedTileBytes;
  const std::int64_t row = op.extent.back();
  if (op.extent.end()[-2] * row < tile / 4) {
    make_rows(op, std::max_element(op.extent.begin(), op.extent.end() - 1) - op.extent.begin());
  }
  // Whole rows where several fit; longer ones are cut so that a few fill a tile. Each cut makes two
  // ragged ends, so the longest take a tile each.
  const std::int64_t num_rows = op.extent.end()[-2];
  const std::int64_t widest = tile / std::min<std::int64_t>(num_rows, row > 2 * tile ? 1 : 4);
  const std::int64_t width = std::min(row, round_up(even_step(row, widest), 8 * kVector));
  const std::int64_t pitch = image_pitch(width * read, row_stride(op.sources[0]));
  const std::int64_t cast_pitch = image_pitch(width * written, row_stride(op.destinations[0]));
  const std::int64_t room = (kSharedBytes - 6 * kVector) / (pitch + (casts ? cast_pitch : 0));
  const std::int64_t rows =
      even_step(num_rows, std::max<std::int64_t>(std::min(tile / width, room), 1));

  Draft draft{std::move(op), casts ? Path::kConverted : Path::kShifted, 1};
  draft.images = {draft.add_image(rows, width * read, pitch, row_stride(draft.op.sources[0]))};
  add_destinations(draft,
                   casts ? draft.add_image(rows, width * written, cast_pitch, 0) : draft.images[0]);
  draft.cut(0, width);
  draft.cut(1, rows);
  return draft;
}

Draft transposed_draft(BoxOp op, std::size_t dim) {
  make_rows(op, dim);
  const std::int64_t read = size_of(op.from);
  const std::int64_t written = size_of(op.to);
  const std::array lengths = {op.extent.back(), op.extent.end()[-2]};
  const std::int64_t down = op.sources[0].strides.back();
  Draft draft{std::move(op), Path::kTransposed, written};
  draft.by_destination = true;  // Lines written in part cost more than lines read in part.
  const auto add_image = [&](std::int64_t rows, std::int64_t width, std::int64_t global_pitch) {
    const std::int64_t pitch = image_pitch(width, global_pitch);
    return draft.add_image(rows, width, pitch % kVector == 0 ? staggered(pitch) : pitch,
                           global_pitch);
  };
  const auto lay_out = [&](const std::array<std::int64_t, 2>& sides) {
    draft.shared_bytes = 0;
    draft.images = {add_image(sides[0], sides[1] * read, down)};
    add_destinations(draft,
                     add_image(sides[1], sides[0] * written, row_stride(draft.op.destinations[0])));
    return draft.shared_bytes <= kSharedBytes;
  };
  // Doubles a side while there is room, and favours the source's rows, which are prefetched. Powers
  // of two keep their alignment.
  std::array<std::int64_t, 2> sides = {1, 1};
  const auto grow = [&](std::size_t d) {
    std::array<std::int64_t, 2> next = sides;
    next.at(d) = std::min(2 * next.at(d), lengths.at(d));
    if (next == sides || !lay_out(next)) return false;
    sides = next;
    return true;
  };
  while (grow(4 * sides[0] * written > sides[1] * read ? 1 : 0) || grow(0) || grow(1)) {
  }
  lay_out(sides);
  draft.cut(0, sides[0]);
  draft.cut(1, sides[1]);
  return draft;
}

}  // namespace shardmesh::box
