#include <list>
#include <map>

#include "shardmesh/collectives/mpi/mpi_api.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/core/error.h"

namespace shardmesh::mpi {
namespace {

/// Sends each value, after its key and a space, to every rank; each keeps the latest.
class MpiStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    // A peer that takes none is dead or has left, and writers repeat their values anyway.
    constexpr std::size_t kMostUntaken = 64;
    const std::lock_guard lock(mpi_.mutex);
    progress();
    values_[key] = value;
    const auto message = std::make_shared<std::string>(key + ' ' + value);
    for (int peer = 0; peer < mpi_.size; ++peer) {
      if (peer == mpi_.rank || sends_[peer].size() >= kMostUntaken) continue;
      MPI_Request request = nullptr;
      if (api_.Issend(message->data(), static_cast<int>(message->size()), api_.byte, peer, 0,
                      mpi_.control, &request) == MPI_SUCCESS) {
        sends_[peer].push_back({request, message});
      }
    }
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::lock_guard lock(mpi_.mutex);
    progress();
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

  bool contains(const std::string& key) override { return get(key).has_value(); }

  void erase(const std::string& key) override {
    const std::lock_guard lock(mpi_.mutex);
    values_.erase(key);
  }

 private:
  struct Pending {
    MPI_Request request;
    std::shared_ptr<std::string> message;
  };

  /// Calls `finish` on the requests at the front that are done.
  template <class Finish>
  void retire(std::map<int, std::list<Pending>>& by_peer, Finish finish) {
    for (auto& entry : by_peer) {
      for (std::list<Pending>& pending = entry.second; !pending.empty(); pending.pop_front()) {
        int done = 0;
        const int status = api_.Test(&pending.front().request, &done, MPI_STATUS_IGNORE);
        if (status == MPI_SUCCESS && done == 0) break;
        if (status == MPI_SUCCESS) finish(*pending.front().message);
      }
    }
  }

  // Receives do not block either, since a sender may freeze halfway through a long message.
  void progress() {
    mpi_.check_running();
    // A probe that finds nothing only then looks at the network, so it takes two misses to be sure.
    for (int misses = 0; misses < 2;) {
      int found = 0;
      int bytes = 0;
      MPI_Status status;
      api_.check(api_.Iprobe(MPI_ANY_SOURCE, 0, mpi_.control, &found, &status));
      if (found == 0) {
        ++misses;
        continue;
      }
      api_.check(api_.Get_count(&status, api_.byte, &bytes));
      Pending pending{nullptr, std::make_shared<std::string>(bytes, '\0')};
      api_.check(api_.Irecv(pending.message->data(), bytes, api_.byte, status.MPI_SOURCE, 0,
                            mpi_.control, &pending.request));
      receives_[status.MPI_SOURCE].push_back(std::move(pending));
    }
    retire(sends_, [](const std::string&) {});
    retire(receives_, [&](const std::string& message) {
      const std::size_t space = message.find(' ');
      values_[message.substr(0, space)] = message.substr(space + 1);
    });
  }

  const Api& api_ = Api::get();
  Lifetime& mpi_ = Lifetime::get();
  std::map<std::string, std::string> values_;
  std::map<int, std::list<Pending>> sends_;
  std::map<int, std::list<Pending>> receives_;
};

}  // namespace

std::shared_ptr<Store> store() {
  // Never destroyed: MPI may still read the messages in flight.
  static const auto* const instance = new std::shared_ptr<Store>(std::make_shared<MpiStore>());
  return *instance;
}

}  // namespace shardmesh::mpi
