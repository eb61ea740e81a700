#include "shardmesh/checkpoint/load/destinations.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/sameness.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/overlap.h"

namespace shardmesh::checkpoint {
namespace {

void check_destination(const Catalog& catalog, const std::string& path, const std::string& name,
                       const View& out, const CheckpointOptions& options) {
  const StoredTensor& stored = *find_stored(catalog, name);
  const bool quantized = !out.quantized().empty();
  if (!quantized && cast_dtype(kLoad, out.dtype(), options.dtype) != out.dtype() &&
      codes_of(catalog, stored) == nullptr) {
    fail("{} goes into {}, which is not the dtype given; leave dtype out", subject(name),
         shardmesh::name(out.dtype()));
  }
  const Reading reading = reading_as(kLoad, catalog, name, out.dtype());
  if (reading.shape() != out.shape()) {
    fail("{} has shape {} in {}, but its destination has shape {}; make them equal", subject(name),
         to_string(reading.shape()), quote_path(path), to_string(out.shape()));
  }
  if (!reading.scaling) check_castable(subject(name), stored.dtype, out.dtype());
}

/// Compares the parts that `out` takes of the two, as it would get them.
bool read_alike(const Catalog& catalog, const StoredTensor& a, const StoredTensor& b,
                const DTensor& out, const Advance& advance) {
  if (a.is_tied_to(b)) return true;
  constexpr std::int64_t kHalf = kBatchBytes / 2;
  const auto buffer = allocate_pageable(kBatchBytes);
  Reader reader(catalog, [&](std::int64_t /*bytes*/) { advance(0); });
  for (const DTensorForm::Component& component : out.form()->components) {
    const Portion portion =
        Portion::dense(out.layout().shard_ranges(out.shape(), component.position), out.dtype());
    const std::vector<Read> first = plan_reads(a, ShardFinder(a), portion);
    const std::vector<Read> second = plan_reads(b, ShardFinder(b), portion);
    const std::int64_t bytes = num_elements(component.form.shape) * size_of(out.dtype());
    for (std::int64_t at = 0; at < bytes; at += kHalf) {
      const Range window{at, std::min(at + kHalf, bytes)};
      reader.add_window(first, window, buffer.get());
      reader.add_window(second, window, buffer.get() + kHalf);
      reader.flush();
      if (std::memcmp(buffer.get(), buffer.get() + kHalf, window.size()) != 0) return false;
    }
  }
  return true;
}

/// Likewise for their scales, if they have any.
bool have_equal_scales(const Catalog& catalog, const StoredTensor& a, const StoredTensor& b) {
  const auto bytes_of = [&](const StoredTensor* scales) {
    std::vector<char> bytes(num_elements(scales->shape) * size_of(scales->dtype));
    read_dense(catalog, *scales,
               StoredTensor::whole("", scales->dtype, scales->shape, {}).ranges(0), scales->dtype,
               bytes.data());
    return bytes;
  };
  return std::ranges::equal(scales_of(catalog, a), scales_of(catalog, b), {}, bytes_of, bytes_of);
}

}  // namespace

std::string subject(std::string_view name) {
  return fmt::format("{}: tensor {}", kLoad, quote(name));
}

void refuse_missing(const Catalog& catalog, const std::string& path, const std::string& name,
                    std::string_view kind, std::size_t others) {
  std::vector<std::string> names;
  names.reserve(catalog.tensors.size() + catalog.values.size());
  for (const StoredTensor& tensor : catalog.tensors) names.push_back(tensor.name);
  for (const StoredValue& value : catalog.values) names.push_back(value.name);
  // The same model is often saved with and without a prefix such as "model.".
  const auto prefixed = std::ranges::find_if(names, [&](const std::string& other) {
    return other.ends_with('.' + name) || name.ends_with('.' + other);
  });
  const auto meant = std::ranges::count(names, name) > 0 ? name
                     : prefixed != names.end()           ? *prefixed
                                                         : closest(name, names);
  fail("{}: {} has no {} {}{}; {}", kLoad, quote_path(path), kind, quote(name),
       others > 0 ? fmt::format(", nor {} more of the names given", others) : "",
       name.find('*') != std::string::npos ? "to use patterns, give Rules"
       : meant == name                     ? "it has a plain value of that name"
       : meant ? fmt::format("did you mean {}? If so, give rename", quote(*meant))
               : "'shardmesh inspect' lists those that it has, and strict=False skips the others");
}

DTensor allocate(const Catalog& catalog, const std::string& name, const Layout& layout,
                 const CheckpointOptions& options, Device& device) {
  const Reading reading = reading_under(kLoad, catalog, name, options.dtype);
  layout.check_shape(subject(name), reading.shape());
  if (!layout.partial().axes.empty())
    check_reducible(subject(name), reading.dtype, layout.partial().reduction);
  return device.empty(reading.shape(), reading.dtype, layout, options.streams);
}

void check_destinations(const Catalog& catalog, const std::string& path, const NamedViews& outs,
                        const CheckpointOptions& options) {
  std::vector<End> ends;
  for (const auto& [name, out] : outs) {
    check_destination(catalog, path, name, out, options);
    ends.emplace_back(out);
  }
  try {
    shardmesh::check_destinations(kLoad, {}, ends);
  } catch (const BatchError& error) {
    std::vector<std::string> names;
    for (const std::size_t t : error.tensors())
      names.push_back(quote(std::next(outs.begin(), static_cast<std::ptrdiff_t>(t))->first));
    fail("{} (in {})", error.what(), fmt::join(names, " and "));
  }
}

void add_outs(NamedViews& outs, const NamedViews& more) {
  for (const auto& [name, out] : more) {
    if (!outs.emplace(name, out).second)
      fail("{} is read as part of a quantised tensor; leave it out", subject(name));
  }
}

void drop_tied(const Catalog& catalog, const std::string& path, NamedViews& outs,
               const Advance& advance) {
  std::vector<std::string> names;
  std::vector<DTensor> tensors;
  std::vector<const StoredTensor*> stored;
  for (const bool present : {true, false}) {
    for (const auto& [name, out] : outs) {
      const StoredTensor* found = find_stored(catalog, name);
      if (out.mosaic() || !out.quantized().empty() || (found != nullptr) != present) continue;
      names.push_back(name);
      tensors.push_back(out.tensors()[0]);
      stored.push_back(found);
    }
  }
  const std::vector<std::size_t> firsts = first_in_same_memory(tensors);
  // Where its shards are empty, this process cannot tell a tie. It leaves that to the others.
  std::set<std::pair<Dims, std::uint64_t>> stored_elsewhere;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const DTensor& out = tensors[t];
    const StoredTensor* first = stored[firsts[t]];
    if (!has_elements_here(out) && num_elements(out.shape()) > 0) {
      const std::pair form(out.shape(), out.layout().hash());
      if (stored[t] != nullptr) stored_elsewhere.insert(form);
      if (stored[t] == nullptr && stored_elsewhere.contains(form)) outs.erase(names[t]);
    }
    if (firsts[t] == t || first == nullptr) continue;
    if (stored[t] != nullptr) {
      for (const std::size_t each : {firsts[t], t})
        check_destination(catalog, path, names[each], out, {});
      const bool plain = first->shape == out.shape() && stored[t]->shape == out.shape();
      if (!(plain ? read_alike(catalog, *first, *stored[t], out, advance)
                  : first->is_tied_to(*stored[t])) ||
          !have_equal_scales(catalog, *first, *stored[t])) {
        fail("{}: {} and {} are one tensor here, but differ in {}; untie them, or leave one out",
             kLoad, quote(names[firsts[t]]), quote(names[t]), quote_path(path));
      }
    }
    outs.erase(names[t]);
  }
}

}  // namespace shardmesh::checkpoint
