#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/work.h"

namespace shardmesh::checkpoint {

class Scales;

/// A copy whose source is a stored shard.
struct Read {
  const StoredTensor* tensor;
  std::size_t shard;
  BoxOp copy;
  char* to = nullptr;  ///< In host memory.
  /// If set, the codes are multiplied by them first. All reads of a tensor have the same.
  std::shared_ptr<const Scales> scales;
  bool is_staged = false;  ///< Whether `to` is a buffer that is dropped if the read fails.
};

/// The reads that fill a portion, with `to` unset.
std::vector<Read> plan_reads(const StoredTensor& tensor, const ShardFinder& finder,
                             const Portion& portion);

/// Likewise for a region from the tensor's elements to offsets in an array of `dtype`.
std::vector<Read> plan_reads(const StoredTensor& tensor, const ShardFinder& finder,
                             const Region& region, DType dtype);

/// Reads parts of shards on several threads, in the order of the files. Each chunk is read once for
/// all that want it, into a buffer of the library's, and is checked before any of it is passed on.
/// Failures are CheckpointErrors that name the file and the tensor.
class Reader {
 public:
  /// `advance` counts the bytes written to destinations.
  Reader(const Catalog& catalog, Advance advance)
      : catalog_(catalog), advance_(std::move(advance)) {}

  /// It is done by the end of the next `flush`.
  void add(Read read);
  /// Adds what lies in `window` of a dense destination, to be written from `to` on.
  void add_window(std::span<const Read> reads, Range window, char* to);
  void flush();

  /// Checks every byte, which `advance` counts. Returns the first fault of each file.
  std::vector<std::string> verify();

 private:
  struct Task {
    const StoredTensor* tensor;
    std::size_t shard;
    Range bytes;                  // Of the shard; starts at a chunk.
    std::span<const Read> reads;  // None to check it only.
    bool is_first = false;        // Of those for the same reads.
  };

  void run(std::span<const Task> tasks);
  std::int64_t run(const Task& task) const;
  void open(std::size_t file, const StoredTensor& tensor);
  void check_unchanged() const;

  const Catalog& catalog_;
  Advance advance_;
  std::vector<Read> pending_;
  std::map<std::size_t, File> files_;
};

/// Fills `to` with `ranges` of a tensor, densely, as `dtype`.
void read_dense(const Catalog& catalog, const StoredTensor& tensor, const ShardRanges& ranges,
                DType dtype, void* to);

template <class Element>
std::vector<Element> read_whole(const Catalog& catalog, const StoredTensor& tensor, DType dtype) {
  std::vector<Element> values(num_elements(tensor.shape));
  read_dense(catalog, tensor, StoredTensor::whole("", dtype, tensor.shape, {}).ranges(0), dtype,
             values.data());
  return values;
}

}  // namespace shardmesh::checkpoint
