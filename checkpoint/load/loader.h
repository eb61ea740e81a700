#pragma once

#include <array>
#include <memory>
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
  /// A box of a component on a GPU, which is staged as windows of its dense form.
  struct Upload {
    Tensor component;
    std::vector<Read> reads;
    BoxOp copy;

    std::int64_t bytes() const { return num_elements(copy.extent) * size_of(copy.to); }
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
  void add_uploads(std::vector<Upload> uploads);
  void flush();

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
