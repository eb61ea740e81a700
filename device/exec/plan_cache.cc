#include "shardmesh/device/exec/plan_cache.h"

#include <algorithm>

#include "shardmesh/core/hash.h"
#include "shardmesh/device/exec/executable.h"

namespace shardmesh {
namespace {

template <class T>
bool are_equal(const std::shared_ptr<const T>& a, const std::shared_ptr<const T>& b) {
  return a == b || (a && b && *a == *b);
}

}  // namespace

PlanCache::Form::Form(const End& end) : mosaic(end.mosaic) {
  for (const DTensor& tensor : end.tensors) tensors.push_back(tensor.form());
  for (const Quantized& tensor : end.quantized) formats.push_back(tensor.format());
}

bool PlanCache::Form::matches(const End& end) const {
  return are_equal(mosaic, end.mosaic) &&
         std::ranges::equal(formats, end.quantized, {}, {}, &Quantized::format) &&
         std::ranges::equal(tensors, end.tensors, are_equal<DTensorForm>, {}, &DTensor::form);
}

std::uint64_t PlanCache::Query::hash() const {
  Hasher hasher;
  hasher.add_text(operation).add(options.max_scratch.value_or(-1));
  hasher.add(options.native_collectives)
      .add(options.fast_reductions)
      .add(options.label)
      .add(pools_own_gpus);
  for (const Request& r : requests) {
    for (const End* end : {&r.source, &r.out}) {
      for (const DTensor& tensor : end->tensors) hasher.add(tensor.form()->hash);
      if (end->mosaic) hasher.add(end->mosaic->hash());
    }
    if (r.allocates()) hasher.add(r.layout.hash()).add(r.dtype);
  }
  return hasher.value();
}

bool PlanCache::Item::matches(const Request& other) const {
  return source.matches(other.source) && out.matches(other.out) && layout == other.layout &&
         dtype == other.dtype;
}

std::shared_ptr<const void> PlanCache::find_any(const Query& query) {
  if (const auto found = entries_.find(query.hash())) {
    const Entry& entry = **found;
    if (entry.session == &query.session && entry.operation == query.operation &&
        entry.options == query.options && entry.pools_own_gpus == query.pools_own_gpus &&
        entry.settings == query.settings &&
        std::equal(entry.items.begin(), entry.items.end(), query.requests.begin(),
                   query.requests.end(), std::mem_fn(&Item::matches))) {
      ++hits_;
      return entry.compiled;
    }
  }
  ++misses_;
  return nullptr;
}

void PlanCache::insert_any(const Query& query, std::shared_ptr<const void> compiled,
                           std::int64_t cost) {
  Entry entry{std::string(query.operation),
              query.options,
              query.pools_own_gpus,
              query.settings,
              {},
              &query.session,
              std::move(compiled)};
  for (const Request& r : query.requests) {
    entry.items.push_back({Form(r.source), Form(r.out), r.layout, r.dtype});
  }
  entries_.replace(query.hash(), std::make_shared<const Entry>(std::move(entry)), cost);
}

void PlanCache::add_stats(DeviceStats& stats) const {
  stats.plan_hits = hits_;
  stats.plan_misses = misses_;
  stats.plans_cached = std::ssize(entries_);
}

}  // namespace shardmesh
