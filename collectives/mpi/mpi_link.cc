#include <algorithm>
#include <map>
#include <utility>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/mpi/mpi_api.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::mpi {
namespace {

constexpr int kHeaderTag = 1;
constexpr int kDataTag = 2;
constexpr int kGroupTag = 3;
/// MPI counts in 32 bits.
constexpr std::int64_t kLongestMessage = std::int64_t{1} << 30;

class MpiLink final : public Link {
 public:
  MpiLink(std::shared_ptr<Monitor> monitor, std::int32_t first_process)
      : monitor_(std::move(monitor)), first_process_(first_process) {
    // A communicator of its own keeps out the messages of an earlier start that failed.
    check(api_.Comm_idup(Lifetime::get().control, &lent_->comm, &requests_.emplace_back()));
    finish("MPI to make a communicator", /*cancellable=*/false);
  }

  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  ~MpiLink() override {
    const std::lock_guard lock(Lifetime::get().mutex);
    if (lent_ == nullptr || Lifetime::get().finalized || monitor_->failed()) return;
    for (auto& group : groups_) api_.Comm_free(&group.second);
    api_.Comm_free(&lent_->comm);
  }

  void greet(const Operation& operation, std::span<const std::int32_t> peers) override {
    Lifetime::get().check_running();
    std::vector<std::uint64_t>& headers = lent_->headers;
    headers.assign(peers.size() + 1, operation.fingerprint);
    for (std::size_t i = 0; i < peers.size(); ++i) {
      post(api_.Irecv, &headers[i], sizeof(std::uint64_t), peers[i], kHeaderTag);
      post(api_.Isend, &headers.back(), sizeof(std::uint64_t), peers[i], kHeaderTag);
    }
    finish("the other ranks to call the same operation", /*cancellable=*/true);
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (headers[i] == operation.fingerprint) continue;
      monitor_->disagree(operation, rank_name(monitor_->topology(), peers[i]));
    }
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    Lifetime::get().check_running();
    for (const Wire& w : receives) post(api_.Irecv, w.data, w.bytes, w.peer, kDataTag);
    for (const Wire& w : sends) post(api_.Isend, w.data, w.bytes, w.peer, kDataTag);
    finish("data from MPI", /*cancellable=*/true);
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
    finish(name(call.kind), /*cancellable=*/false);
  }

 private:
  /// What MPI may still write to after a failure, when it is abandoned.
  struct Lent {
    MPI_Comm comm = nullptr;
    std::vector<std::uint64_t> headers;
  };

  void check(int status) {
    if (status != MPI_SUCCESS) monitor_->blame(api_.describe(status));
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
      const int status = function(static_cast<char*>(data) + at,
                                  static_cast<int>(std::min(kLongestMessage, bytes - at)),
                                  api_.byte, process - first_process_, tag, lent_->comm, &request);
      if (status == MPI_SUCCESS) requests_.push_back(request);
      if (status != MPI_SUCCESS) post_status_ = status;
    }
  }

  void finish(std::string_view what, bool cancellable) {
    try {
      check(std::exchange(post_status_, MPI_SUCCESS));
      monitor_->wait(what, [&] {
        int done = 0;
        check(api_.Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                           MPI_STATUSES_IGNORE));
        return done != 0;
      });
    } catch (...) {
      auto* const none = api_.library.require("ompi_request_null");
      for (MPI_Request& request : requests_) {
        if (!cancellable || request == none) continue;
        api_.Cancel(&request);
        api_.Request_free(&request);
      }
      static auto* const abandoned = new std::vector<std::unique_ptr<Lent>>;
      abandoned->push_back(std::move(lent_));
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
    std::future<int> result = in_background([ranks, made, parent = lent_->comm] {
      const Api& api = Api::get();
      MPI_Group all = nullptr;
      MPI_Group some = nullptr;
      api.Comm_group(parent, &all);
      api.Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some);
      const int status = api.Comm_create_group(parent, some, kGroupTag, made.get());
      api.Group_free(&some);
      api.Group_free(&all);
      return status;
    });
    monitor_->wait("MPI to make a communicator", [&] { return is_ready(result); });
    check(result.get());
    check(api_.Comm_set_errhandler(*made, api_.predefined<MPI_Errhandler>("errors_return")));
    return groups_[group] = *made;
  }

  const Api& api_ = Api::get();
  std::shared_ptr<Monitor> monitor_;
  std::int32_t first_process_;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  std::vector<MPI_Request> requests_;
  int post_status_ = MPI_SUCCESS;
  std::map<std::vector<std::int32_t>, MPI_Comm> groups_;
};

}  // namespace

std::unique_ptr<Link> make_link(std::shared_ptr<Monitor> monitor, std::int32_t first_process) {
  return std::make_unique<MpiLink>(std::move(monitor), first_process);
}

}  // namespace shardmesh::mpi
