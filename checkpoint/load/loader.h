#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/staging.h"
#include "shardmesh/device/view.h"

namespace shardmesh::checkpoint {

/// Fills components. The host's are read into directly. A GPU's pass through two pinned buffers,
/// one of which is read into while the other is copied up.
class Loader {
 public:
  Loader(const Session& session, const Catalog& catalog, const Queues& queues,
         const Advance& advance)
      : advance_(advance),
        reader_(catalog, advance),
        staging_{Staging(session, queues), Staging(session, queues)} {}

  /// What filling `out` writes in this process.
  static std::int64_t bytes_of(const View& out);

  /// `scales` is null unless the tensor is to be dequantised.
  void add(const StoredTensor& stored, const View& out,
           const std::shared_ptr<const Scales>& scales);
  void finish();

 private:
  /// A box that is staged as windows of its dense form, and fills components on GPUs.
  struct Upload {
    struct Target {
      Tensor component;
      BoxOp copy;
    };

    std::vector<Read> reads;
    std::vector<Target> targets;
    std::int64_t bytes;
  };
  struct Part {
    std::shared_ptr<const Upload> upload;
    Range window;
    std::int64_t place;
  };

  /// `copy` goes from the dense form of a box to the component. `plan(staged)` gives the reads that
  /// fill that form, or else the box itself.
  template <class Plan>
  void add_box(const DTensor& out, std::size_t c, BoxOp copy, Plan plan,
               std::vector<Upload>& uploads);
  /// For components on GPUs that cut the stored rows into long runs, and together fill a box. That
  /// is staged as it is stored, and the GPUs cut it. `plan(portion)` gives the reads of a portion.
  template <class Plan>
  static std::optional<Upload> side_by_side(const DTensor& out, Plan plan);
  void add_uploads(std::vector<Upload> uploads);
  void flush();
  void copy_up(const Part& part, char* buffer);

  const Advance& advance_;
  Reader reader_;
  std::optional<CpuSeries> series_;  // Once there are uploads.
  std::array<Staging, 2> staging_;
  std::size_t turn_ = 0;
  std::vector<Part> batch_;
  std::int64_t batch_bytes_ = 0;
  std::int64_t scale_bytes_ = 0;  // Of those that pending reads may keep alive.
};

}  // namespace shardmesh::checkpoint
