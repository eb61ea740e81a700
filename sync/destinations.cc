#include "shardmesh/sync/destinations.h"

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/overlap.h"

namespace shardmesh::sync {
namespace {

constexpr std::string_view kOperation = "Subscriber";

void add_identity(const Part& part, Dims& key) {
  key.insert(key.end(), part.shape.begin(), part.shape.end());
  key.insert(key.end(), part.start.begin(), part.start.end());
  if (part.view.mosaic()) key.push_back(static_cast<std::int64_t>(part.view.mosaic()->hash()));
  End(part.view).for_each_stored([&](const DTensor& tensor) {
    key.push_back(static_cast<std::int64_t>(tensor.form()->hash));
    for (const DTensor::Storage& storage : tensor.storage())
      key.push_back(reinterpret_cast<std::intptr_t>(storage.data));
  });
}

}  // namespace

Destinations::Destinations(Parts parts) : parts_(std::move(parts)), buffers_(parts_) {
  std::map<Dims, std::size_t> by_identity;
  std::vector<End> ends;
  std::vector<const std::string*> names;
  for (auto entry = parts_.begin(); entry != parts_.end();) {
    const std::string& name = entry->first;
    Tie tie{{&name}};
    Dims identity;
    bool holds_any = false;
    for (; entry != parts_.end() && entry->first == name; ++entry) {
      const Part& part = *tie.parts.emplace_back(&entry->second);
      add_identity(part, identity);
      std::vector<Piece>& pieces = tie.pieces.emplace_back();
      for_name(kOperation, name, [&] {
        if (part.view.quantized().empty()) pieces = pieces_of(part);
      });
      holds_any = holds_any || !pieces.empty() || !part.view.quantized().empty();
    }
    const auto [same, is_new] = by_identity.try_emplace(std::move(identity), ties_.size());
    if (!is_new && holds_any) {
      ties_[same->second].names.push_back(&name);
      continue;
    }
    for (const Part* part : tie.parts) {
      ends.emplace_back(part->view);
      names.push_back(&name);
    }
    ties_.push_back(std::move(tie));
  }
  try {
    check_destinations(kOperation, {}, ends);
  } catch (const BatchError& error) {
    std::vector<std::string> quoted;
    for (const std::size_t index : error.tensors()) quoted.push_back(quote(*names.at(index)));
    fail("{}: {}", list_some(quoted), error.what());
  }
}

Wants::Wants(const Destinations& destinations, const Catalogue& published,
             std::int64_t max_scratch) {
  std::vector<NamedPart> quantized;
  for (const Destinations::Tie& tie : destinations.ties_) {
    const auto found = std::ranges::find_if(
        tie.names, [&](const std::string* name) { return find_form(published, *name) >= 0; });
    const std::string& name = **(found == tie.names.end() ? tie.names.begin() : found);
    for (std::size_t p = 0; p < tie.parts.size(); ++p) {
      // A part of which this process holds nothing is still checked against the catalogue.
      add_plain(name, *tie.parts[p], tie.pieces[p]);
      if (!tie.parts[p]->view.quantized().empty()) quantized.push_back({&name, tie.parts[p]});
    }
  }
  vats_.emplace(quantized, published, max_scratch, wants_);
}

void Wants::add_plain(const std::string& name, const Part& part, const std::vector<Piece>& pieces) {
  const Holding* const last = wants_.empty() ? nullptr : &wants_.back().holding;
  if (last == nullptr || last->name != name || last->shape != part.shape ||
      last->dtype != part.view.dtype()) {
    wants_.push_back({{name, part.shape, part.view.dtype()}});
  }
  std::vector<Piece>& wanted = wants_.back().holding.pieces;
  std::map<std::pair<Memory, Dims>, const Piece*> first_with;
  for (const Piece& piece : pieces) {
    Dims bounds;
    for (const Range range : piece.extent) bounds.insert(bounds.end(), {range.start, range.stop});
    const auto [first, is_new] = first_with.try_emplace({piece.memory, std::move(bounds)}, &piece);
    if (is_new) {
      wanted.push_back(piece);
    } else {
      echoes_[piece.memory].add(first->second->span_of(piece.extent), piece.span_of(piece.extent));
    }
  }
}

std::vector<Holding> Wants::lasting() const {
  std::map<std::string_view, const Holding*> by_name;
  for (const Want& want : wants_) {
    if (want.round == 0 && !want.holding.pieces.empty())
      by_name.emplace(want.holding.name, &want.holding);
  }
  std::vector<Holding> holdings;
  holdings.reserve(by_name.size());
  for (const auto& entry : by_name) holdings.push_back(*entry.second);
  return holdings;
}

void Wants::finish(std::uint32_t round, const std::function<Porter&(Memory)>& porter_of) {
  if (round > 0) return vats_->quantize(round, porter_of);
  for (auto& [memory, copies] : echoes_) porter_of(memory).run(copies);
}

}  // namespace shardmesh::sync
