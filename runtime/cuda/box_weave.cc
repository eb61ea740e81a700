// An op's leading dimensions count *rows*, and the others lie within a row. Operands whose rows
// interleave or touch form a *port*, and ops that share ports form a *bundle*, which is one job.
// Rows are first tried as large as possible, with one leading dimension, and then smaller.

#include "shardmesh/runtime/cuda/box_weave.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>

namespace shardmesh::box {
namespace {

constexpr std::int64_t kLine = 128;
constexpr std::int64_t kLongestRow = kTileBytes / 2;
/// Little enough that shared memory does not limit the blocks on a processor.
constexpr std::int64_t kWovenSharedBytes = std::int64_t{28} << 10;
/// Ops that merely touch are joined up to this; more rows in a tile spread the cost of its columns.
constexpr std::int64_t kLongEnoughRow = 2048;
/// With fewer rows, the columns would be a large part of what is read.
constexpr std::int64_t kFewestRows = 32;
/// Tiles with less than this leave their threads idle.
constexpr std::int64_t kLeastTileBytes = 1024;
constexpr std::int64_t kLeastCastTileBytes = 4096;

/// One operand's share of a row.
struct Piece {
  std::size_t op;
  const Operand* operand;
  bool written;
  std::int64_t start;  // Its first byte, and past its last.
  std::int64_t stop;
};

struct Port {
  std::span<const Piece> pieces;
  std::int64_t stop;

  const Operand& first() const { return *pieces[0].operand; }
  bool written() const { return pieces[0].written; }
  std::int64_t start() const { return pieces[0].start; }
  std::int64_t width() const { return stop - start(); }
};

std::int64_t header_bytes(std::span<const Port> ports) {
  return round_up(std::ssize(ports) * std::int64_t{sizeof(Spot)}, kVector);
}

class Weaver {
 public:
  Weaver(const std::vector<BoxOp>& ops, std::span<void* const> bases, std::size_t leading)
      : ops_(ops), bases_(bases), leading_(leading), parents_(ops.size()), sizes_(ops.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (std::size_t op = 0; op < ops.size(); ++op) add_pieces(op);
    std::sort(pieces_.begin(), pieces_.end(), [&](const Piece& a, const Piece& b) {
      const auto order = compare_rows(a, b);
      return order != 0 ? order < 0 : std::pair(a.start, a.op) < std::pair(b.start, b.op);
    });
    // Pieces that interleave cannot be parted.
    for (const Port& port :
         find_ports([](const Port&port, const Piece&next) { return next.start < port.stop; })) {
      for (const Piece& piece : port.pieces) join(port.pieces[0].op, piece.op);
    }
    find_ports([&](const Port& port, const Piece& next) {
      const std::size_t last = port.pieces.back().op;
      if (next.start == port.stop && sizes_[root(last)] + sizes_[root(next.op)] <= enough(last)) {
        join(last, next.op);
      }
      return next.start <= port.stop;
    });
  }

  /// Emits the bundles that make good jobs, and says by op whether it is in one.
  std::vector<bool> emit_bundles(const std::function<void(Draft)>& emit) {
    std::map<std::size_t, std::vector<Port>> bundles;
    for (const Port& port : find_ports([&](const Port&port, const Piece&next) {
           return next.start <= port.stop && root(next.op) == root(port.pieces[0].op);
         })) {
      bundles[root(port.pieces[0].op)].push_back(port);
    }
    std::vector<bool> woven(ops_.size());
    for (auto& [op, ports] : bundles) {
      if (sizes_[op] > kLongestRow || ports.size() > kMostWovenViews) continue;
      std::optional<Draft> draft = draft_of(ports);
      if (!draft) continue;
      for (const Port& port : ports) {
        for (const Piece& piece : port.pieces) woven[piece.op] = true;
      }
      emit(std::move(*draft));
    }
    return woven;
  }

 private:
  std::span<const std::int64_t> outer(const Dims& dims) const { return {dims.data(), leading_}; }
  std::span<const std::int64_t> inner(const Dims& dims) const {
    return std::span(dims).subspan(leading_);
  }
  std::int64_t row_elements(const BoxOp& op) const {
    const auto dims = inner(op.extent);
    return std::accumulate(dims.begin(), dims.end(), std::int64_t{1}, std::multiplies());
  }
  /// At its wider end.
  std::int64_t row_bytes(const BoxOp& op) const {
    return row_elements(op) * std::max(size_of(op.from), size_of(op.to));
  }
  std::int64_t global_pitch(const Port& port) const { return port.first().strides[leading_ - 1]; }
  const BoxOp& op_of(const Port& port) const { return ops_[port.pieces[0].op]; }
  /// Where rows are few, they must be longer to fill a tile.
  std::int64_t enough(std::size_t op) const {
    return std::clamp(kTileBytes / ops_[op].extent[leading_ - 1], kLongEnoughRow, kLongestRow);
  }

  void add_pieces(std::size_t index) {
    const BoxOp& op = ops_[index];
    if (op.extent.size() < leading_ || row_bytes(op) > kLongestRow ||
        num_elements(op.extent) < kFewestRows * row_elements(op)) {
      return;
    }
    for (const auto* operands : {&op.sources, &op.destinations}) {
      for (const Operand& operand : *operands) {
        const bool written = operands == &op.destinations;
        Piece piece{index, &operand, written, operand.address.offset,
                    operand.address.offset + size_of(written ? op.to : op.from)};
        for (std::size_t d = leading_; d < op.extent.size(); ++d) {
          (operand.strides[d] < 0 ? piece.start : piece.stop) +=
              (op.extent[d] - 1) * operand.strides[d];
        }
        pieces_.push_back(piece);
      }
    }
    sizes_[index] = row_bytes(op);
  }

  /// Equal for pieces that could share a port. Destinations come first, and so are joined first.
  std::strong_ordering compare_rows(const Piece& a, const Piece& b) const {
    const auto kind = [&](const Piece& piece) {
      const BoxOp& op = ops_[piece.op];
      return std::tuple(!piece.written, piece.operand->address.base,
                        op.is_plain_copy() ? std::pair<DType, DType>() : std::pair(op.from, op.to));
    };
    auto order = kind(a) <=> kind(b);
    for (std::size_t d = 0; d < leading_ && order == 0; ++d) {
      order = std::pair(ops_[a.op].extent[d], a.operand->strides[d]) <=>
              std::pair(ops_[b.op].extent[d], b.operand->strides[d]);
    }
    return order;
  }

  /// Cuts the pieces into ports, each of which grows while `takes` the next piece.
  template <class Takes>
  std::vector<Port> find_ports(Takes takes) const {
    std::vector<Port> ports;
    for (const Piece& piece : pieces_) {
      if (!ports.empty() && compare_rows(ports.back().pieces[0], piece) == 0 &&
          takes(ports.back(), piece)) {
        Port& port = ports.back();
        port = {{port.pieces.data(), port.pieces.size() + 1}, std::max(port.stop, piece.stop)};
      } else {
        ports.push_back({{&piece, 1}, piece.stop});
      }
    }
    return ports;
  }

  std::size_t root(std::size_t op) {
    while (parents_[op] != op) op = parents_[op] = parents_[parents_[op]];
    return op;
  }

  void join(std::size_t a, std::size_t b) {
    a = root(a);
    b = root(b);
    if (a == b) return;
    parents_[b] = a;
    sizes_[a] += sizes_[b];
  }

  /// The bytes that are adjacent in every operand, at each index of the other inner dimensions.
  std::int64_t run_bytes(const BoxOp& op) const {
    const bool dense = op.extent.size() > leading_ && op.has_dense_rows();
    return size_of(op.to) * (dense ? op.extent.back() : 1);
  }

  std::int64_t unit_of(std::span<const Port> ports) const {
    if (const BoxOp& op = op_of(ports[0]); !op.is_plain_copy()) return size_of(op.to);
    std::uint64_t bits = kVector;
    for (const Port& port : ports) {
      for (const Piece& piece : port.pieces) {
        const BoxOp& op = ops_[piece.op];
        const Dims& strides = piece.operand->strides;
        const std::size_t stepped = strides.size() - (run_bytes(op) > size_of(op.to) ? 1 : 0);
        bits |= reinterpret_cast<std::uintptr_t>(bases_[piece.operand->address.base]) + piece.start;
        bits |= run_bytes(op);
        for (std::size_t d = 0; d < stepped; ++d) bits |= strides[d];
      }
    }
    return std::int64_t{1} << std::countr_zero(bits);
  }

  /// Whether two destinations receive the same rows, as replicas do.
  bool alike(const Port& a, const Port& b) const {
    return std::ranges::equal(a.pieces, b.pieces, [&](const Piece& p, const Piece& q) {
      return p.op == q.op && p.stop - a.stop == q.stop - b.stop &&
             std::ranges::equal(inner(p.operand->strides), inner(q.operand->strides));
    });
  }

  /// The sources are the first of `ports`.
  void add_columns(Draft& draft, std::span<const Port> ports, std::size_t destination) const {
    const Port& port = ports[destination];
    const std::size_t first_column = draft.columns.size();
    draft.columns.resize(first_column + port.width() / draft.unit);
    for (const Piece& piece : port.pieces) {
      const BoxOp& op = ops_[piece.op];
      const Operand& read = op.sources[0];
      const auto source = std::ranges::find_if(ports, [&](const Port& candidate) {
        return std::ranges::find(candidate.pieces, &read, &Piece::operand) !=
               candidate.pieces.end();
      });
      const std::int64_t size = size_of(op.to);
      // A cast's unit is an element, and so is its run.
      const std::int64_t run = op.is_plain_copy() ? run_bytes(op) : size;
      const std::int64_t end = row_elements(op) * size;
      for (std::int64_t byte = 0; byte < end; byte += run) {
        std::int64_t from = read.address.offset - source->start();
        std::int64_t to = piece.operand->address.offset - port.start();
        for (std::int64_t d = std::ssize(op.extent) - 1, rest = byte / size; rest > 0; --d) {
          from += rest % op.extent[d] * read.strides[d];
          to += rest % op.extent[d] * piece.operand->strides[d];
          rest /= op.extent[d];
        }
        Column* column = &draft.columns[first_column + to / draft.unit];
        for (std::int64_t at = 0; at < run; at += draft.unit) {
          *column++ = {static_cast<std::uint16_t>(source - ports.begin()),
                       static_cast<std::uint16_t>(destination),
                       static_cast<std::uint16_t>(from + at), static_cast<std::uint16_t>(to + at)};
        }
      }
    }
  }

  /// How many rows make a tile, or 0 if the ports make no good job.
  std::int64_t tile_rows(std::span<const Port> ports,
                         std::span<const std::size_t> originals) const {
    std::int64_t payload = 0;
    std::int64_t fetched = 0;
    std::int64_t pitches = 0;
    std::int64_t room = kWovenSharedBytes - header_bytes(ports);
    for (std::size_t p = 0; p < ports.size(); ++p) {
      const Port& port = ports[p];
      std::int64_t filled = 0;
      for (const Piece& piece : port.pieces) {
        const BoxOp& op = ops_[piece.op];
        filled += row_elements(op) * size_of(port.written() ? op.to : op.from);
      }
      if (port.written()) {
        // Gaps must not be written, and short runs are mostly ragged edge.
        if (filled != port.width() || (global_pitch(port) != filled && filled < 2 * kVector))
          return 0;
        if (originals[p] != p) continue;
      } else {
        payload += filled;
        fetched += port.width();
      }
      pitches += image_pitch(port.width(), global_pitch(port));
      room -= 3 * kVector;
    }
    const std::int64_t fitting = std::min(kTileBytes / payload, room / pitches);
    // A source's gaps are fetched too. Shorter rows would skip them, but may make small tiles.
    if (fitting < 1 || fetched > (payload < kTileBytes / 4 ? 8 : 2) * payload) return 0;
    const std::int64_t all = op_of(ports[0]).extent[leading_ - 1];
    std::int64_t rows = even_step(all, fitting);
    // Tiles of joined rows write whole lines, if few rows make one.
    std::int64_t grain = 1;
    for (const Port& port : ports) {
      if (port.written() && global_pitch(port) == port.width())
        grain = std::max(grain, kLine / std::gcd(kLine, port.width()));
    }
    while (grain > 1 && fitting % grain > fitting / 4) grain /= 2;
    if (rows < all) rows = std::min(round_up(rows, grain), fitting / grain * grain);
    const bool casts = !op_of(ports[0]).is_plain_copy();
    return rows * payload < (casts ? kLeastCastTileBytes : kLeastTileBytes) ? 0 : rows;
  }

  std::optional<Draft> draft_of(std::vector<Port>& ports) const {
    // Each side begins with the port that is likeliest to share lines with another job.
    const auto sharing = [&](const Port& port) {
      return global_pitch(port) == port.width() ? INT64_MAX : port.width();
    };
    std::ranges::stable_sort(ports, {},
                             [&](const Port& p) { return std::pair(p.written(), sharing(p)); });
    std::vector<std::size_t> originals;
    for (const Port& port : ports) {
      const auto same = [&](const Port& p) {
        return p.written() == port.written() && alike(p, port);
      };
      originals.push_back(std::ranges::find_if(ports, same) - ports.begin());
    }
    std::int64_t rows = tile_rows(ports, originals);
    if (rows == 0) return std::nullopt;

    const auto extent = outer(op_of(ports[0]).extent);
    Draft draft{{Dims(extent.begin(), extent.end())}, Path::kWoven, unit_of(ports)};
    if (const BoxOp& op = op_of(ports[0]); !op.is_plain_copy()) {
      draft.op.from = op.from;
      draft.op.to = op.to;
    }
    draft.shared_bytes = header_bytes(ports);
    draft.originals = originals;
    bool has_replicas = false;
    for (std::size_t p = 0; p < ports.size(); ++p) {
      const Port& port = ports[p];
      has_replicas = has_replicas || originals[p] != p;
      const auto strides = outer(port.first().strides);
      auto& operands = port.written() ? draft.op.destinations : draft.op.sources;
      operands.push_back(
          {{port.first().address.base, port.start()}, Dims(strides.begin(), strides.end())});
      const std::int64_t pitch = image_pitch(port.width(), global_pitch(port));
      Image image = originals[p] == p ? draft.add_image(rows, port.width(), pitch, 0)
                                      : draft.images[originals[p]];
      image.global_pitch = static_cast<std::int32_t>(global_pitch(port));
      draft.images.push_back(image);
      if (port.written() && originals[p] == p) add_columns(draft, ports, p);
    }
    draft.by_destination = sharing(ports[draft.op.sources.size()]) < sharing(ports[0]);
    const std::int64_t sharers = kMostVectorColumns / std::ssize(draft.columns);
    if (draft.unit == kVector && sharers > 0 && !has_replicas) {
      draft.path = Path::kWovenVectors;
      draft.shared_bytes = 0;
      rows = std::min(extent.back(), sharers * kWovenRowsAtOnce * kVectorsAtOnce);
    }
    draft.cut(0, rows);
    return draft;
  }

  const std::vector<BoxOp>& ops_;
  std::span<void* const> bases_;
  std::size_t leading_;
  std::vector<Piece> pieces_;
  std::vector<std::size_t> parents_;  // By op: a forest whose trees are the bundles.
  std::vector<std::int64_t> sizes_;   // By root: the bytes in a row of its bundle.
};

}  // namespace

void weave(std::vector<BoxOp>& ops, std::span<void* const> bases,
           const std::function<void(Draft)>& emit) {
  for (std::size_t leading = 1; leading <= kDims && !ops.empty(); ++leading) {
    const std::vector<bool> woven = Weaver(ops, bases, leading).emit_bundles(emit);
    std::vector<BoxOp> left;
    for (std::size_t op = 0; op < ops.size(); ++op) {
      if (!woven[op]) left.push_back(std::move(ops[op]));
    }
    ops = std::move(left);
  }
}

}  // namespace shardmesh::box
