#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/state.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/notation/rules.h"

#pragma GCC visibility push(default)
/// Sharded checkpoints in safetensors files; `docs/checkpoints.md` has the format and the
/// guarantees. A `path` to read is a saved folder, a `.safetensors` file, a Hugging Face folder, or
/// a folder of `torch.distributed.checkpoint`.
///
/// Every call but `save_async` is done on return. They throw InvalidArgument or CheckpointError.
/// Threads may call them at once.
namespace shardmesh {

using NamedTensors = std::map<std::string, DTensor>;
using NamedViews = std::map<std::string, View>;
using NamedLayouts = std::map<std::string, Layout>;

struct CheckpointOptions {
  /// Floating-point tensors are cast to it, and the others kept as they are. So are the scales of
  /// quantised weights. Their codes are dequantised, except by `save`, which keeps them.
  std::optional<DType> dtype;
  Streams streams;
  /// Draws a bar if standard error is a terminal and the work takes a while.
  bool progress_bar = true;
  /// Called on the caller's thread with this process's bytes. It may throw to stop the work.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;

  /// Patterns for the stored names to read. None means all.
  std::vector<std::string> select;
  /// Pairs of a stored name and the name to use for it; the first that fits decides. What a `*`
  /// matches in the one replaces that `*` in the other.
  std::vector<std::pair<std::string, std::string>> rename;
  /// Whether a load fails on a name that the checkpoint lacks.
  bool strict = true;
  /// Whether a save compares replicas in full, and not just the small ones and the others' starts.
  bool check_replicas = false;
  /// Ranks of this job that call the save or load, besides those that hold a device of its meshes.
  std::vector<int> ranks;
  /// Called on the caller's thread. The default prints to standard error.
  std::function<void(const std::string&)> on_warning;
};

// All processes that hold a device of any of the meshes call these, each with at least the tensors
// that it holds. An error on one is an error on all.

/// Replaces the checkpoint in `directory` at one stroke, or leaves it as it was.
void save(const std::string& directory, const NamedTensors& tensors,
          const CheckpointOptions& options = {}, Device& device = default_device());

/// Reads the named tensors, each straight into its layout.
NamedTensors load(const std::string& path, const NamedLayouts& layouts,
                  const CheckpointOptions& options = {}, Device& device = default_device());
/// Reads all tensors that the rules do not skip.
NamedTensors load(const std::string& path, const Rules& rules,
                  const CheckpointOptions& options = {}, Device& device = default_device());
/// Reads into existing tensors, in their layouts and dtypes. After a CheckpointError they may hold
/// a mixture of old values and loaded ones, but none that failed its checksum.
void load_into(const std::string& path, const NamedTensors& outs,
               const CheckpointOptions& options = {});

// The same for views. These are templates so that lists of DTensors in braces are not ambiguous.

/// It first copies each view to the host memory of the processes that hold it, in equal parts.
/// A Quantized is saved as its codes, and scales that are named after them.
template <class = void>
void save(const std::string& directory, const NamedViews& views,
          const CheckpointOptions& options = {}, Device& device = default_device());
template <>
void save<void>(const std::string&, const NamedViews&, const CheckpointOptions&, Device&);
/// It reads only what the views' own elements need. A Quantized takes stored codes and
/// scales as they are, and quantises stored values.
template <class = void>
void load_into(const std::string& path, const NamedViews& outs,
               const CheckpointOptions& options = {});
template <>
void load_into<void>(const std::string&, const NamedViews&, const CheckpointOptions&);

// The same for nested state. Unless it is one dict of tensors, or `ranks` is set, every rank of the
// job calls the save.

void save_state(const std::string& directory, const State& state,
                const CheckpointOptions& options = {}, Device& device = default_device());

struct LoadedState {
  State state;
  std::vector<std::string> missing;     ///< What the checkpoint lacks; it is left as it was given.
  std::vector<std::string> unexpected;  ///< What this process's state had no place for.
};

/// Fills the Views in `state`, and returns it with a new tensor for each Layout and with the stored
/// plain values.
LoadedState load_state(const std::string& path, State state, const CheckpointOptions& options = {},
                       Device& device = default_device());

/// A save that goes on in the background. Copies refer to the same one. Threads may share it.
class PendingSave {
 public:
  class Task;

  explicit PendingSave(std::shared_ptr<Task> task) : task_(std::move(task)) {}

  bool done() const;
  /// Returns when the checkpoint is committed, or throws the save's error.
  void wait() const;

 private:
  std::shared_ptr<Task> task_;
};

/// Copies this process's share to host memory, in stream order, and saves that in the background.
/// Any later save first waits for it. An error that `wait` has not thrown is thrown by the next
/// save, or else is printed at exit, with status 1. It reports no progress.
PendingSave save_async(const std::string& directory, const State& state,
                       const CheckpointOptions& options = {}, Device& device = default_device());
/// Frees the host memory that `save_async` keeps for its next call, once no save is using it.
void free_snapshot_memory();

// The rest work from files alone, in one process and with no device.

struct CheckpointInfo {
  struct Tensor {
    Dims shape;
    DType dtype;
    std::string layout;  ///< That it was saved from, for people to read; may be empty.
    std::int64_t num_shards;
    /// That of `dtype`. For a tensor that cannot be read it is the file's own, and `dtype` is
    /// uint8.
    std::string dtype_name;
    std::int64_t bytes = 0;
  };
  struct File {
    std::string name;
    std::int64_t bytes;
  };

  std::string format;  ///< "shardmesh", "safetensors", "huggingface" or "dcp".
  bool has_checksums = false;
  std::map<std::string, Tensor> tensors;
  std::vector<File> files;
  std::vector<std::string> values;  ///< The names of the plain values.
};

/// Reads no tensor's data.
CheckpointInfo inspect_checkpoint(const std::string& path);
/// Under the names that the options select and give.
CheckpointInfo inspect_checkpoint(const std::string& path, const CheckpointOptions& options);

/// Reads every byte that has a checksum, and describes each damaged file. Throws if the index or
/// the headers that stand for it cannot be read.
std::vector<std::string> verify_checkpoint(const std::string& path,
                                           const CheckpointOptions& options = {});

/// Saves a copy in `directory`, cut as the rules say. Their meshes' devices need not exist.
void reshard_checkpoint(const std::string& path, const std::string& directory, const Rules& rules,
                        const CheckpointOptions& options = {});

inline constexpr std::int64_t kDefaultFileBytes = 5'000'000'000;

/// Writes whole tensors: to one file if `destination` ends in ".safetensors", and else to a Hugging
/// Face folder, in files of at most `max_file_bytes` of data unless a tensor is larger. It replaces
/// the weights there at one stroke. A folder also gets the source's config and tokenizer files.
void export_safetensors(const std::string& path, const std::string& destination,
                        const CheckpointOptions& options = {},
                        std::int64_t max_file_bytes = kDefaultFileBytes);

struct QuantizedExport {
  BlockShape block;
  std::vector<std::string> quantized;  ///< The weights that are now codes and scales.
  std::vector<std::string> kept;       ///< The other weights of two or more dimensions.
};

/// Writes a Hugging Face folder whose linear layers are quantised, as transformers loads them.
/// `kind` must be "fp8". The default block is the largest of 128, 64, 32 and 16 that divides them
/// all. The model's config.json must be beside the source's files, or else in `destination`; it is
/// written with a `quantization_config`, and the tokenizer's files are copied.
QuantizedExport export_quantized(const std::string& path, const std::string& destination,
                                 std::string_view kind, const QuantizedOptions& quantized = {},
                                 const CheckpointOptions& options = {},
                                 std::int64_t max_file_bytes = kDefaultFileBytes);

}  // namespace shardmesh
#pragma GCC visibility pop
