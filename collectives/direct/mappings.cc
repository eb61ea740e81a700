#include "shardmesh/collectives/direct/mappings.h"

#include <algorithm>

namespace shardmesh::direct {
namespace {

constexpr std::int64_t kWeightOfWhole = 16;

std::int64_t weight_of(const Allocation& allocation) {
  return allocation.kind == Allocation::Kind::kWhole ? kWeightOfWhole : 1;
}

std::uintptr_t end_of(const Allocation& allocation) { return allocation.start + allocation.bytes; }

}  // namespace

bool Exports::cover(std::uintptr_t start, std::int64_t bytes, std::vector<ExportPtr>& out) {
  const std::size_t before = out.size();
  std::uintptr_t range = 0;
  for (std::uintptr_t at = start; at < start + bytes;) {
    const Allocation allocation = sharing_.find(at);
    // Only the pieces of one range are sure to adjoin in the launcher too.
    const bool adjoins = at == start || (range != 0 && allocation.range_start == range);
    const ExportPtr found = adjoins ? find_or_add(allocation) : nullptr;
    if (!found) {
      out.resize(before);
      return false;
    }
    found->last_use = ++uses_;
    if (out.empty() || out.back() != found) out.push_back(found);
    range = allocation.range_start;
    at = end_of(allocation);
  }
  return true;
}

ExportPtr Exports::find_or_add(const Allocation& allocation) {
  if (allocation.kind == Allocation::Kind::kPrivate) return nullptr;
  auto entry = by_start_.lower_bound(allocation.start);
  if (entry != by_start_.end() && entry->second->allocation.id == allocation.id) {
    return entry->second;
  }
  // Whatever had these addresses has been freed.
  if (entry != by_start_.begin() &&
      end_of(std::prev(entry)->second->allocation) > allocation.start) {
    --entry;
  }
  while (entry != by_start_.end() && entry->first < end_of(allocation)) entry = drop(entry);

  const std::optional<GpuSharing::Handle> handle = allocation.kind == Allocation::Kind::kWhole
                                                       ? sharing_.export_whole(allocation)
                                                       : GpuSharing::Handle{};
  if (!handle) return nullptr;
  weight_ += weight_of(allocation);
  return by_start_[allocation.start] = std::make_shared<Export>(Export{allocation, *handle});
}

Exports::ByStart::iterator Exports::drop(ByStart::iterator entry) {
  entry->second->dropped = true;
  weight_ -= weight_of(entry->second->allocation);
  on_drop_(*entry->second);
  return by_start_.erase(entry);
}

void Exports::sweep() {
  for (auto entry = by_start_.begin(); entry != by_start_.end();) {
    entry = is_alive(*entry->second) ? std::next(entry) : drop(entry);
  }
}

// Closing a mapping waits for the launcher's GPU, so many go at once.
void Exports::trim() {
  if (weight_ <= kMost * kWeightOfWhole) return;
  std::vector<ByStart::iterator> unheld;
  for (auto entry = by_start_.begin(); entry != by_start_.end(); ++entry) {
    if (entry->second.use_count() == 1) unheld.push_back(entry);
  }
  std::ranges::sort(unheld, {}, [](ByStart::iterator entry) { return entry->second->last_use; });
  for (const ByStart::iterator entry : unheld) {
    if (weight_ > kMost * kWeightOfWhole * 3 / 4) drop(entry);
  }
}

void Imports::open(const GpuSharing& sharing, const Notice& notice, const Descriptor& descriptor) {
  const Allocation& there = notice.allocation;
  Mapping mapping{there.bytes};
  if (there.kind == Allocation::Kind::kWhole) {
    mapping.start = sharing.open_whole(notice.handle);
  } else {
    std::erase_if(ranges_, [](const auto& range) { return range.second.expired(); });
    std::weak_ptr<char>& twin = ranges_[{there.range_start, there.range_bytes}];
    mapping.range = twin.expired() ? sharing.reserve(there.range_bytes) : twin.lock();
    twin = mapping.range;
    mapping.start = sharing.open_piece(
        descriptor.get(), mapping.range.get() + (there.start - there.range_start), there.bytes);
  }
  by_start_.emplace(there.start, std::move(mapping));
}

void Imports::drop(const Allocation& allocation) {
  if (auto entry = by_start_.extract(allocation.start))
    dropped_.push_back(std::move(entry.mapped()));
}

void Imports::drop_all() {
  for (auto& entry : by_start_) dropped_.push_back(std::move(entry.second));
  by_start_.clear();
}

char* Imports::translate(std::uintptr_t address) const {
  auto entry = by_start_.upper_bound(address);
  if (entry == by_start_.begin()) return nullptr;
  --entry;
  const auto offset = static_cast<std::int64_t>(address - entry->first);
  return offset < entry->second.bytes ? entry->second.start.get() + offset : nullptr;
}

}  // namespace shardmesh::direct
