#include "shardmesh/sparse/mail.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/world.h"
#include "shardmesh/sparse/entries.h"

namespace shardmesh {
namespace {

/// A batch of dense relayouts of vectors on a mesh with one position for each member. They bring
/// the planner's staging cap, the choice of transport and the agreement check with them.
class Post {
 public:
  Post(std::string_view operation, const std::vector<std::int32_t>& members, Memory carrier,
       std::uint64_t label, Device& device)
      : operation_(operation),
        world_(World::current()),
        mesh_(Mesh::local({{"client", std::ssize(members)}})),
        own_(std::find(members.begin(), members.end(), world_->self()) - members.begin()),
        senders_(place(members, carrier)),
        receivers_(place(members, Memory::host())),
        carrier_(carrier),
        label_(label),
        device_(device) {}

  std::int64_t own() const { return own_; }
  Layout whole() const { return Layout::replicated(mesh_, 1); }
  Layout cut(Dims sizes) const {
    return {{{.axes = {"client"}, .sizes = std::move(sizes)}}, mesh_};
  }

  /// `input` and `output` are this process's shards, in host memory.
  void add(DType dtype, const Layout& from, const void* input, const Layout& to, void* output) {
    const Dims shape = {*from.split(0).fixed_size()};
    const Tensor sent = host_view(input, dtype, from.shard_shape(shape, own_));
    const Tensor received = host_view(output, dtype, to.shard_shape(shape, own_));
    const DTensor& source = tensors_.emplace_back(
        assemble(shape, dtype, from, {carrier_.is_gpu() ? device_.copy(sent, carrier_) : sent},
                 {{own_, 0}}));
    const DTensor& out = tensors_.emplace_back(assemble(shape, dtype, to, {received}, {{own_, 0}}));
    requests_.push_back({&source, &out, to, dtype, Disguise{from, senders_, {own_}},
                         Disguise{to, receivers_, {own_}}});
  }

  void deliver() {
    if (requests_.empty()) return;
    device_.run(operation_, requests_, {.plan = {.label = label_}});
    world_->await_verdict();
    requests_.clear();
  }

 private:
  Placement place(const std::vector<std::int32_t>& members, Memory memory) const {
    std::vector<Slot> slots;
    slots.reserve(members.size());
    for (const std::int32_t member : members) {
      slots.push_back(world_->slot_in(operation_, memory, member));
    }
    return Placement(std::move(slots));
  }

  std::string_view operation_;
  std::shared_ptr<const World> world_;
  Mesh mesh_;
  std::int64_t own_;
  Placement senders_;
  Placement receivers_;
  Memory carrier_;
  std::uint64_t label_;
  Device& device_;
  std::deque<DTensor> tensors_;
  std::vector<Request> requests_;
};

}  // namespace

Mail exchange_mail(std::string_view operation, const std::vector<std::int32_t>& members,
                   const Mail& outgoing, Memory carrier, std::uint64_t label, Device& device) {
  const std::int64_t count = std::ssize(members);
  Post post(operation, members, carrier, label, device);
  Dims sizes(count * count);  // By sender, then receiver.
  post.add(DType::kInt64, post.cut(Dims(count, count)), outgoing.sizes.data(), post.whole(),
           sizes.data());
  post.deliver();

  Mail incoming;
  for (std::int64_t s = 0; s < count; ++s) incoming.sizes.push_back(sizes[s * count + post.own()]);
  incoming.bytes.resize(std::reduce(incoming.sizes.begin(), incoming.sizes.end()));
  std::byte* next = incoming.bytes.data();
  for (std::int64_t s = 0; s < count; next += incoming.sizes[s++]) {
    const Dims shares(sizes.begin() + s * count, sizes.begin() + (s + 1) * count);
    Dims held(count);
    held[s] = std::reduce(shares.begin(), shares.end());
    if (held[s] == 0) continue;
    post.add(DType::kUInt8, post.cut(held), outgoing.bytes.data(), post.cut(shares), next);
  }
  post.deliver();
  return incoming;
}

}  // namespace shardmesh
