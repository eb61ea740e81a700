#include "shardmesh/sparse/route.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/plan/router.h"
#include "shardmesh/runtime/profiler.h"
#include "shardmesh/sparse/locator.h"

namespace shardmesh {
namespace {

/// Sorts this process's entries by the processes that are to get them from it.
class Dispatcher {
 public:
  Dispatcher(std::string_view operation, const SparseDTensor& tensor, const Layout& layout)
      : tensor_(tensor),
        from_(Session::current()->bind(operation, tensor.layout().mesh())),
        to_(Session::current()->bind(operation, layout.mesh())),
        source_(tensor.layout(), tensor.shape()),
        target_(layout, tensor.shape()) {
    if (from_->positions.size() != tensor.components().size()) {
      fail("{}: mesh {} no longer has the tensor's devices; make tensors after initialize",
           operation, tensor.layout().mesh().summary());
    }
    members_ = Session::current()->processes_of(operation, {tensor.layout().mesh(), layout.mesh()});
    // All devices of a mesh are of one kind.
    on_gpus_ = from_->placement[0].rank.kind == DeviceKind::kGpu &&
               to_->placement[0].rank.kind == DeviceKind::kGpu;
    outboxes_.assign(members_.size(), Entries(tensor.shape().size(), tensor.dtype()));
    label_ = Hasher()
                 .add_all(tensor.shape())
                 .add(tensor.dtype())
                 .add(tensor.layout().portable_hash())
                 .add(layout.portable_hash())
                 .add(from_->placement.hash())
                 .add(to_->placement.hash())
                 .value();
  }

  const std::vector<std::int32_t>& members() const { return members_; }
  bool on_gpus() const { return on_gpus_; }
  std::uint64_t label() const { return label_; }
  std::vector<Entries>& outboxes() { return outboxes_; }
  std::size_t member(std::int32_t process) const {
    return std::find(members_.begin(), members_.end(), process) - members_.begin();
  }

  void add(std::size_t component, const Entries& entries) {
    const std::int64_t position = from_->positions[component];
    const ShardOrigin origin(tensor_.layout().shard_ranges(tensor_.shape(), position));
    std::map<std::pair<std::int64_t, std::int64_t>, std::vector<std::size_t>> known;
    auto last = known.end();
    Dims index;
    for (std::size_t e = 0; e < entries.size(); ++e) {
      origin.to_global(entries.index(e), index);
      const std::pair cells(source_.cell(index), target_.cell(index));
      if (last == known.end() || last->first != cells) last = known.find(cells);
      if (last == known.end()) last = known.emplace(cells, served_by(position)).first;
      for (const std::size_t m : last->second) outboxes_[m].add(index, entries.value(e));
    }
  }

 private:
  /// The members that get the locators' last cells from `position`.
  std::vector<std::size_t> served_by(std::int64_t position) const {
    std::vector<Member> holders;
    for (std::int64_t holder : source_.holders()) {
      holder += source_.pending_offset(position);
      holders.push_back({from_->placement[holder], static_cast<std::int32_t>(holder)});
    }
    std::ranges::stable_sort(holders, {}, &Member::slot);
    std::map<std::int32_t, Slot> receivers;
    for (const std::int64_t p : target_.holders()) {
      receivers.emplace(to_->placement[p].rank.process, to_->placement[p]);
    }
    std::vector<std::size_t> served;
    for (const auto& [process, slot] : receivers) {
      const Members near = nearest_to(holders, slot);
      if (near[process % near.size()].position == position) served.push_back(member(process));
    }
    return served;
  }

  const SparseDTensor& tensor_;
  std::shared_ptr<const BoundMesh> from_;
  std::shared_ptr<const BoundMesh> to_;
  Locator source_;
  Locator target_;
  std::vector<std::int32_t> members_;
  bool on_gpus_;
  std::uint64_t label_;
  std::vector<Entries> outboxes_;  // By member.
};

}  // namespace

Entries fetch_entries(std::string_view operation, const SparseDTensor& tensor, const Layout& layout,
                      Device& device) {
  const ProfilerRange range(operation, "sparse");
  const auto session = Session::current();
  Dispatcher dispatcher(operation, tensor, layout);
  const std::size_t own = dispatcher.member(session->self());
  if (own == dispatcher.members().size()) return {tensor.shape().size(), tensor.dtype()};
  for (std::size_t c = 0; c < tensor.components().size(); ++c) {
    dispatcher.add(c, Entries::read(fmt::format("{}: component {}", operation, c),
                                    tensor.components()[c], device));
  }
  Entries entries = std::move(dispatcher.outboxes()[own]);
  if (dispatcher.members().size() > 1) {
    const std::vector<std::int32_t>& members = dispatcher.members();
    Resources& counters = *Engine::of(device).resources();
    std::vector<std::string> letters(members.size());
    for (std::size_t m = 0; m < members.size(); ++m) {
      if (m == own) continue;
      letters[m] = dispatcher.outboxes()[m].encode();
      counters.count(&DeviceStats::bytes_sent, std::ssize(letters[m]));
      if (session->clients()[members[m]].host != session->clients()[session->self()].host) {
        counters.count(&DeviceStats::bytes_sent_between_hosts, std::ssize(letters[m]));
      }
    }
    dispatcher.outboxes().clear();
    counters.count(&DeviceStats::exchanges);
    counters.count(&DeviceStats::messages_sent, std::ssize(members) - 1);
    const auto call = std::make_shared<const Operation>(Operation{
        Hasher().add(dispatcher.label()).add_text(operation).value(), members,
        fmt::format("{} of sparse {} {} from {} to {}", operation, name(tensor.dtype()),
                    to_string(tensor.shape()), tensor.layout().summary(), layout.summary())});
    for (const std::string& letter :
         session->communicator(members).all_to_all(call, letters, dispatcher.on_gpus())) {
      entries.add_encoded(std::as_bytes(std::span(letter)));
    }
  }
  entries.sort();
  return entries;
}

SparseDTensor deal_entries(std::string_view operation, const Entries& entries, const Dims& shape,
                           DType dtype, const Layout& layout, Device& device) {
  const auto session = Session::current();
  const auto bound = session->bind(operation, layout.mesh());
  const Dims& positions = bound->positions;
  std::unordered_map<std::int64_t, std::size_t> component_at;
  for (std::size_t c = 0; c < positions.size(); ++c) component_at[positions[c]] = c;

  Locator locator(layout, shape);
  std::unordered_map<std::int64_t, std::vector<std::size_t>> local_holders;  // By cell.
  std::vector<Entries> shards(positions.size(), Entries(shape.size(), dtype));
  Dims local;
  for (std::size_t e = 0; e < entries.size(); ++e) {
    const auto [holders, fresh] = local_holders.try_emplace(locator.cell(entries.index(e)));
    for (const std::int64_t position : fresh ? locator.holders() : Dims()) {
      const auto found = component_at.find(position);
      if (found != component_at.end()) holders->second.push_back(found->second);
    }
    for (const std::size_t c : holders->second) {
      locator.to_local(entries.index(e), positions[c], local);
      shards[c].add(local, entries.value(e));
    }
  }

  std::vector<SparseTensor> components;
  for (std::size_t c = 0; c < positions.size(); ++c) {
    const Slot& slot = bound->placement[positions[c]];
    const Entries shard = std::move(shards[c]);
    components.push_back(on_device(
        shard.write(layout.shard_shape(shape, positions[c]), session->memory_of(slot.rank), device),
        slot.index));
  }
  return {shape, dtype, layout, std::move(components)};
}

}  // namespace shardmesh
