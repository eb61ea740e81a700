#include "shardmesh/sync/data/mapped.h"

#include <cstring>

#include "shardmesh/sync/net/line.h"

namespace shardmesh::sync {
namespace {

using direct::Notice;

std::string write_notice(const Allocation& allocation, const GpuSharing::Handle& handle = {}) {
  return std::string(direct::bytes_of(Notice{.allocation = allocation, .handle = handle}));
}

Notice read_notice(const std::string& bytes) {
  Notice notice{};
  if (bytes.size() != sizeof(notice)) throw Hangup("it sent a malformed message");
  std::memcpy(&notice, bytes.data(), sizeof(notice));
  return notice;
}

}  // namespace

Lender::Lender(int gpu)
    : memory_(Memory::gpu(gpu)),
      sharing_(make_gpu_sharing(gpu)),
      exports_(*sharing_, [this](const direct::Export& gone) {
        if (!gone.mapped_by.empty()) dropped_.push_back(gone.allocation);
        stale_ = true;
      }) {}

void Lender::sweep(wire::FromSource& news) {
  exports_.sweep();
  for (const Allocation& gone : std::exchange(dropped_, {})) news.add_dropped(write_notice(gone));
}

std::vector<Allocation> Lender::lend(const Stock& stock, const wire::Order& order, bool is_new,
                                     wire::FromSource& answer) {
  sweep(answer);
  if (!is_new && !stale_) return {};
  in_use_.clear();
  stock.fill(order, memory_, [&](const auto&, const Span& span) {
    Range reach{0, size_of(span.dtype)};
    for (std::size_t d = 0; d < span.sizes.size(); ++d)
      (span.strides[d] < 0 ? reach.start : reach.stop) += (span.sizes[d] - 1) * span.strides[d];
    const auto address = reinterpret_cast<std::uintptr_t>(span.data);
    if (!exports_.cover(address + reach.start, reach.size(), in_use_)) answer.set_unmappable(true);
    answer.add_operands(static_cast<std::int64_t>(address));
    answer.add_operands(static_cast<int>(span.dtype));
    answer.mutable_operands()->Add(span.strides.begin(), span.strides.end());
  });
  if (answer.unmappable()) return {};
  exports_.trim();
  sweep(answer);
  stale_ = false;

  std::vector<Allocation> pieces;
  for (const direct::ExportPtr& shared : in_use_) {
    if (!shared->mapped_by.empty()) continue;
    shared->mapped_by = {0};
    answer.add_opened(write_notice(shared->allocation, shared->handle));
    if (shared->allocation.kind == Allocation::Kind::kPiece) pieces.push_back(shared->allocation);
  }
  return pieces;
}

direct::Descriptor Lender::export_piece(const Allocation& piece) const {
  return direct::Descriptor(sharing_->export_piece(piece));
}

void Borrower::follow(const wire::FromSource& news,
                      const std::function<direct::Descriptor()>& next_descriptor) {
  for (const std::string& bytes : news.dropped()) imports_.drop(read_notice(bytes).allocation);
  imports_.close_dropped();
  for (const std::string& bytes : news.opened()) {
    const Notice notice = read_notice(bytes);
    const bool is_piece = notice.allocation.kind == Allocation::Kind::kPiece;
    const direct::Descriptor descriptor = is_piece ? next_descriptor() : direct::Descriptor();
    try {
      imports_.open(*sharing_, notice, descriptor);
    } catch (const DeviceError& error) {
      // As when the owner has just ended. The GPU is sound.
      throw Hangup(std::string("its memory could not be mapped: ") + error.what());
    }
  }
}

Span Borrower::next_span(std::span<const std::int64_t>& operands, const Dims& sizes) const {
  char* const data = operands.size() < 2 + sizes.size() ? nullptr : imports_.translate(operands[0]);
  if (data == nullptr) throw Hangup("it sent a malformed message");
  const auto strides = operands.subspan(2, sizes.size());
  const DType dtype = dtype_of(operands[1]);
  operands = operands.subspan(2 + sizes.size());
  return {sizes, {strides.begin(), strides.end()}, data, dtype};
}

}  // namespace shardmesh::sync
