#include <list>
#include <map>
#include <numeric>
#include <vector>

#include "shardmesh/collectives/mpi/mpi_api.h"
#include "shardmesh/core/error.h"

namespace shardmesh::mpi {
namespace {

/// Sends each value, after its key and a space, to its readers; each keeps the latest. A key alone
/// asks for its value.
class MpiStore final : public Store {
 public:
  explicit MpiStore(const Control& control) : control_(control) {}

  void set(const std::string& key, const std::string& value) override {
    std::vector<std::int32_t> everyone(control_.size);
    std::iota(everyone.begin(), everyone.end(), 0);
    set_for(key, value, everyone);
  }

  void set_for(const std::string& key, const std::string& value,
               std::span<const std::int32_t> readers) override {
    const std::lock_guard lock(mpi_.mutex);
    values_[key] = value;
    const auto message = std::make_shared<std::string>(key + ' ' + value);
    for (const std::int32_t reader : readers) {
      if (reader != control_.rank) unsent_[{reader, key}] = message;
    }
    progress();
  }

  void request(const std::string& key, std::int32_t writer) override {
    const std::lock_guard lock(mpi_.mutex);
    unsent_[{writer, key}] = std::make_shared<std::string>(key);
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
    for (auto entry = by_peer.begin(); entry != by_peer.end();) {
      for (std::list<Pending>& pending = entry->second; !pending.empty(); pending.pop_front()) {
        int done = 0;
        const int status = api_.Test(&pending.front().request, &done, MPI_STATUS_IGNORE);
        if (status == MPI_SUCCESS && done == 0) break;
        if (status == MPI_SUCCESS) finish(entry->first, *pending.front().message);
      }
      entry = entry->second.empty() ? by_peer.erase(entry) : std::next(entry);
    }
  }

  /// A peer that takes none is frozen or gone, so only the latest value of each key waits for it.
  void send_some() {
    constexpr std::size_t kMostUntaken = 64;
    std::erase_if(unsent_, [&](const auto& entry) {
      const auto& [address, message] = entry;
      std::list<Pending>& pending = sends_[address.first];
      if (pending.size() >= kMostUntaken) return false;
      MPI_Request request = nullptr;
      if (api_.Issend(message->data(), static_cast<int>(message->size()), api_.byte, address.first,
                      0, control_.comm, &request) == MPI_SUCCESS) {
        pending.push_back({request, message});
      }
      return true;
    });
  }

  // Receives do not block either, since a sender may freeze halfway through a long message.
  void progress() {
    mpi_.check_running();
    send_some();
    // A probe that finds nothing only then looks at the network, so it takes two misses to be sure.
    for (int misses = 0; misses < 2;) {
      int found = 0;
      int bytes = 0;
      MPI_Status status;
      api_.check(api_.Iprobe(MPI_ANY_SOURCE, 0, control_.comm, &found, &status));
      if (found == 0) {
        ++misses;
        continue;
      }
      api_.check(api_.Get_count(&status, api_.byte, &bytes));
      Pending pending{nullptr, std::make_shared<std::string>(bytes, '\0')};
      api_.check(api_.Irecv(pending.message->data(), bytes, api_.byte, status.MPI_SOURCE, 0,
                            control_.comm, &pending.request));
      receives_[status.MPI_SOURCE].push_back(std::move(pending));
    }
    retire(sends_, [](int, const std::string&) {});
    retire(receives_, [&](int sender, const std::string& message) {
      if (const std::size_t space = message.find(' '); space != std::string::npos) {
        values_[message.substr(0, space)] = message.substr(space + 1);
      } else if (const auto found = values_.find(message); found != values_.end()) {
        unsent_[{sender, message}] = std::make_shared<std::string>(message + ' ' + found->second);
      }
    });
  }

  const Api& api_ = Api::get();
  const Control& control_;
  Lifetime& mpi_ = Lifetime::get();
  std::map<std::string, std::string> values_;
  std::map<std::pair<int, std::string>, std::shared_ptr<std::string>> unsent_;
  std::map<int, std::list<Pending>> sends_;
  std::map<int, std::list<Pending>> receives_;
};

}  // namespace

std::shared_ptr<Store> make_store(const Control& control) {
  return std::make_shared<MpiStore>(control);
}

}  // namespace shardmesh::mpi
