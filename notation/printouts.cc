#include "shardmesh/notation/printouts.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/layout/split.h"
#include "shardmesh/notation/literal.h"
#include "shardmesh/notation/pasted.h"

// Each reader here throws ParseError unless all the text is of its kind.
namespace shardmesh {
namespace {

/// Cut short, since the word may be all of a huge text.
std::string read_dtype(Scanner& in) { return std::string(in.word().substr(0, limits::kNameBytes)); }

/// A dimension's axes: one, or several in brackets.
template <class ReadAxis>
std::string read_split(Scanner& in, ReadAxis read_axis) {
  Split split;
  if (const std::string_view close = literal::accept_bracket(in); close.empty()) {
    split.axes.push_back(read_axis());
  } else {
    literal::read_items(in, close, [&] { split.axes.push_back(read_axis()); });
  }
  return split.axes == std::vector<std::string>{"unsharded"} ? "_" : split.to_string();
}

/// The items of a list in square brackets, joined by commas.
template <class ReadItem>
std::string read_list(Scanner& in, ReadItem read_item) {
  std::vector<std::string> items;
  literal::expect(in, "[");
  literal::read_items(in, "]", [&] { items.push_back(read_item()); });
  return fmt::format("{}", fmt::join(items, ","));
}

std::string_view hlo_instruction(Scanner& in, Stated& stated) {
  if (in.rest().find('\n') != std::string_view::npos) in.fail("this is more than one line");
  in.accept("ROOT ");
  in.until(" ");
  in.expect(" = ");
  if (Scanner type = in; !type.word().empty() && type.rest().starts_with('[') &&
                         type.rest().find_first_not_of("[0123456789,") == type.rest().find(']')) {
    stated.dtype = read_dtype(in);
    stated.shape = literal::read_counts(in, "a size");
    stated.may_be_local = true;
  }
  if (!literal::seek(in, ", sharding=")) in.fail_expecting("a sharding");
  in.expect(", ");
  const std::string_view attribute = in.rest();
  literal::skip_value(in);
  const std::size_t length = attribute.size() - in.rest().size();
  in.accept(in.rest());
  return attribute.substr(0, length);
}

/// Its values, on the lines after the first, are ignored.
std::string_view own_tensor(Scanner& in, Stated& stated) {
  in.expect("<DTensor ");
  stated.dtype = read_dtype(in);
  stated.shape = literal::read_counts(in, "a size");
  literal::expect(in, "as");
  const std::string_view line = trim(in.until("\n"));
  in.accept(in.rest());
  if (!line.ends_with('>')) in.fail_expecting("'>'");
  return line.substr(0, line.size() - 1);
}

std::string jax_type(Scanner& in, Stated& stated) {
  const bool wrapped = in.accept("ShapedArray(");
  in.accept("~");  // A weak type.
  stated = {Dims(), read_dtype(in), /*may_be_local=*/false, /*is_jax=*/true};
  if (stated.dtype.empty()) in.fail_expecting("a dtype");
  // A type with no axes may just not show them.
  if (in.rest().find('@') == std::string_view::npos &&
      in.rest().find("{U:") == std::string_view::npos)
    in.fail_expecting("an axis");
  const auto axis = [&] { return in.name("an axis name"); };
  const auto dim = [&]() -> std::string {
    stated.shape->push_back(in.count("a size"));
    return in.accept("@") ? read_split(in, axis) : "_";
  };
  std::string layout = '[' + read_list(in, dim) + ']';
  const auto read_mark = [&] {
    const bool is_unreduced = in.accept("U:");
    if (!is_unreduced) in.expect("R:");  // These axes replicate.
    std::string axes = read_split(in, axis);
    std::ranges::replace(axes, '*', ',');
    if (is_unreduced) layout += fmt::format("{{sum:{}}}", axes);
  };
  if (in.accept("{")) literal::read_items(in, "}", read_mark);
  if (wrapped) literal::read_items(in, ")", [&] { literal::skip_value(in); });
  return layout;
}

std::string_view gspmd_sharding(Scanner& in, Stated& /*stated*/) {
  if (literal::read_dotted(in) != "GSPMDSharding") in.fail_expecting("'GSPMDSharding'");
  literal::expect(in, "(");
  const std::string_view sharding = in.rest();
  literal::skip_value(in);
  const std::size_t length = sharding.size() - in.rest().size();
  literal::read_items(in, ")", [&] { literal::skip_value(in); });
  return sharding.substr(0, length);
}

std::string python_splits(Scanner& in, Stated& /*stated*/) {
  const auto axis = [&] { return literal::read_string(in, "an axis name"); };
  const auto dim = [&] { return in.accept("None") ? "_" : read_split(in, axis); };
  return '[' + read_list(in, dim) + ']';
}

std::string python_axes(Scanner& in, Stated& /*stated*/) {
  const bool wrapped = in.accept("OrderedDict(");
  const auto pair = [&] {
    literal::expect(in, "(");
    const std::string name = literal::read_string(in, "an axis name");
    literal::expect(in, ",");
    const std::int64_t size = in.count("an axis size");
    literal::expect(in, ")");
    return fmt::format("{}={}", spell_name(name), size);
  };
  std::string axes = read_list(in, pair);
  if (wrapped) in.expect(")");
  return axes;
}

/// Replaces `text` by what `read` finds, if all of it is of that reader's kind.
template <class Read>
bool replace_by(Read read, std::string& text, Stated& stated) {
  try {
    Scanner in("Text", text);
    Stated said;
    const auto found = read(in, said);
    if (!in.done()) return false;
    stated = std::move(said);
    text = trim(found);
    return true;
  } catch (const ParseError&) {
    return false;
  }
}

}  // namespace

std::string from_printout(std::string text, Stated& stated) {
  const auto first_of = [&](auto... readers) { return (replace_by(readers, text, stated) || ...); };
  first_of(own_tensor, jax_type, gspmd_sharding, python_splits, python_axes, hlo_instruction);
  return text;
}

}  // namespace shardmesh
