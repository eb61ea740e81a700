#include "shardmesh/device/exec/component_index.h"

#include <algorithm>
#include "shardmesh/core/fail.h"

namespace shardmesh {

void ComponentIndex::add(std::string_view operation, const Session& session,
                         const std::shared_ptr<const DTensorForm>& form,
                         const Placement& placement) {
  const std::int64_t tensor = num_tensors();
  forms_.push_back(form);
  starts_.push_back(entries_.size());
  for (std::size_t c = 0; c < form->components.size(); ++c) {
    const DTensorForm::Component& component = form->components[c];
    const Rank& rank = placement[component.position].rank;
    if (rank.process != session.self() || session.memory_of(rank) != component.form.memory) {
      fail(
          "{}: component {} is on {}, where mesh {} no longer has its device; make tensors "
          "after initialize",
          operation, c, component.form.memory.to_string(), form->layout.mesh().summary());
    }
    const auto base = static_cast<std::int32_t>(entries_.size() + 1);
    entries_.push_back(
        {{tensor, component.position}, base, rank.unit, &component.form, form->dtype});
  }
  std::sort(entries_.begin() + static_cast<std::ptrdiff_t>(starts_.back()), entries_.end(),
            [](const Entry& a, const Entry& b) { return a.key < b.key; });
}

ComponentView ComponentIndex::operator()(std::size_t move, SideIndex side,
                                         std::int64_t position) const {
  const std::size_t i = moves_[move][side];
  const Entry* last = entries_.data() + (i + 1 < starts_.size() ? starts_[i + 1] : entries_.size());
  const Entry* found =
      std::partition_point(entries_.data() + starts_[i], last,
                           [&](const Entry& e) { return e.key.position < position; });
  if (found == last || found->key.position != position) {
    fail("a tensor lacks its component at position {}; make tensors after initialize", position);
  }
  return {found->base, &found->form->strides};
}

}  // namespace shardmesh
