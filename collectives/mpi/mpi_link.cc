#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/mpi/mpi_api.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh::mpi {
namespace {

using Needs = Standing::Needs;

/// Tags below this are the links', and as many above it are for making groups. MPI's store has 0.
constexpr int kNumTags = 1 << 22;
/// MPI counts in 32 bits.
constexpr std::int64_t kLongestMessage = std::int64_t{1} << 30;

/// All links share one MPI communicator, since making one blocks for good if a rank dies meanwhile.
/// Each sends with a tag that its process has never used, which it tells a peer through MPI's
/// store.
class MpiLink final : public Link {
 public:
  MpiLink(Standing& standing, std::uint64_t session, std::int32_t first_process)
      : standing_(standing),
        name_(Hasher().add(session).add(standing.id()).value()),
        first_process_(first_process) {
    static std::atomic<int> links{0};
    tag_ = 1 + links++ % (kNumTags - 1);
  }

  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  ~MpiLink() override {
    control_.store->erase(tag_key(standing_.self()));
    const std::lock_guard lock(Lifetime::get().mutex);
    if (Lifetime::get().finalized || standing_.failed()) return;
    for (auto& group : groups_) api_.Comm_free(&group.second);
  }

  void greet(std::uint64_t fingerprint, std::span<const std::int32_t> peers) override {
    std::vector<std::uint64_t>& headers = *headers_;
    headers.assign(peers.size() + 1, fingerprint);
    std::vector<Wire> sends;
    std::vector<Wire> receives;
    for (std::size_t i = 0; i < peers.size(); ++i) {
      sends.push_back({peers[i], &headers.back(), sizeof(std::uint64_t)});
      receives.push_back({peers[i], &headers[i], sizeof(std::uint64_t)});
    }
    pass(sends, receives, "the other ranks to call the same operation", Needs::kLink);
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (headers[i] != fingerprint) standing_.disagree(peers[i]);
    }
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    pass(sends, receives, "data from MPI", Needs::kPolling);
  }

  void collective(const CollectiveCall& call, const void* input, void* output,
                  Queue* /*queue*/) override {
    MPI_Comm comm = communicator(call.group);
    const auto count = static_cast<int>(call.count);
    const auto bytes = static_cast<int>(call.count * size_of(call.dtype));
    MPI_Request* request = &requests_.emplace_back();
    if (call.kind == CollectiveKind::kAllGather) {
      check(api_.Iallgather(input, bytes, api_.byte, output, bytes, api_.byte, comm, request));
    } else if (call.kind == CollectiveKind::kBroadcast) {
      if (input != output)
        std::copy_n(static_cast<const char*>(input), bytes, static_cast<char*>(output));
      check(api_.Ibcast(output, bytes, api_.byte, call.root, comm, request));
    } else {
      const auto reduce =
          call.kind == CollectiveKind::kAllReduce ? api_.Iallreduce : api_.Ireduce_scatter_block;
      check(reduce(input, output, count, type_of(call.dtype),
                   api_.predefined<MPI_Op>(fmt::format("op_{}", name(call.reduction))), comm,
                   request));
    }
    finish(name(call.kind), Needs::kPolling, /*cancellable=*/false);
  }

 private:
  /// MPI may still write to them after a failure, so they are then abandoned.
  using Headers = std::vector<std::uint64_t>;

  std::string tag_key(std::int32_t process) const {
    return fmt::format("tag.{:x}.{}", name_, process);
  }

  void pass(std::span<const Wire> sends, std::span<const Wire> receives, std::string_view what,
            Needs needs) {
    Lifetime::get().check_running();
    std::vector<std::int32_t> strangers;
    for (const Wire& wire : sends) {
      if (told_.insert(wire.peer).second) strangers.push_back(wire.peer - first_process_);
    }
    if (!strangers.empty()) {
      control_.store->set_for(tag_key(standing_.self()), std::to_string(tag_), strangers);
    }
    for (const Wire& wire : receives) {
      if (tags_.contains(wire.peer)) continue;
      std::optional<std::string> tag;
      standing_.wait(what,
                     [&] { return (tag = control_.store->get(tag_key(wire.peer))).has_value(); });
      tags_[wire.peer] = std::stoi(*tag);
      control_.store->erase(tag_key(wire.peer));
    }
    for (const Wire& w : receives) post(api_.Irecv, w.data, w.bytes, w.peer, tags_[w.peer]);
    for (const Wire& w : sends) post(api_.Isend, w.data, w.bytes, w.peer, tag_);
    finish(what, needs, /*cancellable=*/true);
  }

  void check(int status) {
    if (status != MPI_SUCCESS) standing_.blame(api_.describe(status));
  }

  MPI_Datatype type_of(DType dtype) const {
    if (is_float(dtype)) {
      return api_.predefined<MPI_Datatype>(dtype == DType::kFloat32 ? "float" : "double");
    }
    return api_.predefined<MPI_Datatype>(fmt::format("{}_t", name(dtype)));
  }

  template <class Function>
  void post(Function function, void* data, std::int64_t bytes, std::int32_t process, int tag) {
    for (std::int64_t at = 0; at < bytes; at += kLongestMessage) {
      MPI_Request request = nullptr;
      const int status = function(
          static_cast<char*>(data) + at, static_cast<int>(std::min(kLongestMessage, bytes - at)),
          api_.byte, process - first_process_, tag, control_.comm, &request);
      if (status == MPI_SUCCESS) requests_.push_back(request);
      if (status != MPI_SUCCESS) post_status_ = status;
    }
  }

  void finish(std::string_view what, Needs needs, bool cancellable) {
    try {
      check(std::exchange(post_status_, MPI_SUCCESS));
      standing_.wait(
          what,
          [&] {
            int done = 0;
            check(api_.Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                               MPI_STATUSES_IGNORE));
            return done != 0;
          },
          needs);
    } catch (...) {
      auto* const none = api_.object("ompi_request_null");
      for (MPI_Request& request : requests_) {
        if (!cancellable || request == none) continue;
        api_.Cancel(&request);
        api_.Request_free(&request);
      }
      static auto* const abandoned = new std::vector<std::unique_ptr<Headers>>;
      const std::lock_guard lock(Lifetime::get().mutex);
      abandoned->push_back(std::move(headers_));
      throw;
    }
    requests_.clear();
  }

  /// The group's ranks are in the order given, which is the mesh's.
  MPI_Comm communicator(const std::vector<std::int32_t>& group) {
    if (const auto found = groups_.find(group); found != groups_.end()) return found->second;
    std::vector<int> ranks;
    for (const std::int32_t process : group) ranks.push_back(process - first_process_);
    const auto made = std::make_shared<MPI_Comm>();
    const int tag = kNumTags + static_cast<int>(name_ % kNumTags);
    std::future<int> result = in_background([ranks, made, tag, parent = control_.comm] {
      const Api& api = Api::get();
      MPI_Group all = nullptr;
      MPI_Group some = nullptr;
      api.Comm_group(parent, &all);
      api.Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some);
      const int status = api.Comm_create_group(parent, some, tag, made.get());
      api.Group_free(&some);
      api.Group_free(&all);
      return status;
    });
    standing_.wait("MPI to make a communicator", [&] { return is_ready(result); });
    check(result.get());
    check(api_.Comm_set_errhandler(*made, api_.predefined<MPI_Errhandler>("errors_return")));
    return groups_[group] = *made;
  }

  const Api& api_ = Api::get();
  const Control& control_ = Control::current();
  Standing& standing_;
  std::uint64_t name_;
  std::int32_t first_process_;
  int tag_;
  std::set<std::int32_t> told_;
  std::map<std::int32_t, int> tags_;  // By peer.
  std::unique_ptr<Headers> headers_ = std::make_unique<Headers>();
  std::vector<MPI_Request> requests_;
  int post_status_ = MPI_SUCCESS;
  std::map<std::vector<std::int32_t>, MPI_Comm> groups_;
};

}  // namespace

std::unique_ptr<Link> make_link(Standing& standing, std::uint64_t session,
                                std::int32_t first_process) {
  return std::make_unique<MpiLink>(standing, session, first_process);
}

}  // namespace shardmesh::mpi
