#include "shardmesh/checkpoint/state/values.h"

#include <algorithm>
#include <bit>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/values.pb.h"
#include "shardmesh/checkpoint/writer.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

using stored::Value;

void check_array(const State::Array& array) {
  check_shape("an array", array.shape, array.dtype);
  if (num_elements(array.shape) * size_of(array.dtype) != std::ssize(array.data)) {
    fail("an array of {} and shape {} cannot have {} bytes", name(array.dtype),
         to_string(array.shape), array.data.size());
  }
}

void check_size(std::size_t bytes) {
  if (static_cast<std::int64_t>(bytes) > limits::kValueBytes) {
    fail("plain values would take {}, past the limit of {}; store large data as tensors",
         format_bytes(static_cast<std::int64_t>(bytes)), format_bytes(limits::kValueBytes));
  }
}

struct Encoder {
  Value& out;
  std::int64_t depth = 0;

  void operator()(std::monostate /*none*/) const { out.set_none(true); }
  void operator()(bool truth) const { out.set_truth(truth); }
  void operator()(std::int64_t integer) const { out.set_integer(integer); }
  void operator()(const State::BigInteger& big) const { out.set_big_integer(big.hexadecimal); }
  void operator()(double real) const { out.set_real(real); }
  void operator()(const std::complex<double>& number) const {
    out.mutable_complex()->set_real(std::bit_cast<std::uint64_t>(number.real()));
    out.mutable_complex()->set_imaginary(std::bit_cast<std::uint64_t>(number.imag()));
  }
  void operator()(const std::string& text) const { out.set_text(text); }
  void operator()(const State::Bytes& bytes) const { out.set_data(bytes.data); }
  void operator()(const State::Array& array) const {
    check_array(array);
    Value::Array& stored = *out.mutable_array();
    stored.set_dtype(std::string(name(array.dtype)));
    stored.mutable_shape()->Assign(array.shape.begin(), array.shape.end());
    stored.set_data(array.data);
    stored.set_origin(static_cast<std::uint32_t>(array.origin));
  }
  void operator()(const State::List& list) const { add(list, *out.mutable_list()); }
  void operator()(const State::Tuple& tuple) const { add(tuple.items, *out.mutable_tuple()); }
  void operator()(const State::Dict& dict) const {
    Value::Items& items = *out.mutable_dict();
    for (const auto& [key, value] : dict) {
      add(std::span(&key, 1), items);
      add(std::span(&value, 1), items);
    }
  }
  void operator()(const State::PerRank& /*own*/) const {
    fail("it has a PerRank inside another, or under a key that is not text or an integer");
  }
  void operator()(const View& /*view*/) const {
    fail("a PerRank cannot hold a distributed tensor; give each rank's tensor a name of its own");
  }
  void operator()(const Layout& /*layout*/) const {
    fail("a Layout has no values to save; give a tensor, or the layout's text");
  }

  void add(std::span<const State> items, Value::Items& to) const {
    if (depth == limits::kStateDepth) fail("it is nested over {} deep; flatten it", depth);
    for (const State& item : items) std::visit(Encoder{*to.add_items(), depth + 1}, item.content());
  }
};

State decode(const Value& value);

State::List decode(const Value::Items& items) {
  State::List list;
  list.reserve(items.items_size());
  for (const Value& item : items.items()) list.push_back(decode(item));
  return list;
}

State::Array decode(const Value::Array& stored) {
  if (stored.origin() > static_cast<std::uint32_t>(State::Array::Origin::kTorch))
    fail("an array has the unknown origin {}", stored.origin());
  State::Array array{parse_dtype(stored.dtype()),
                     {stored.shape().begin(), stored.shape().end()},
                     stored.data(),
                     static_cast<State::Array::Origin>(stored.origin())};
  check_array(array);
  return array;
}

State::Dict pair_up(State::List items) {
  if (items.size() % 2 != 0) fail("a dict's last key has no value");
  State::Dict dict;
  for (std::size_t i = 0; i < items.size(); i += 2)
    dict.push_back({std::move(items[i]), std::move(items[i + 1])});
  return dict;
}

State decode(const Value& value) {
  switch (value.kind_case()) {
    case Value::kNone:
      return {};
    case Value::kTruth:
      return value.truth();
    case Value::kInteger:
      return value.integer();
    case Value::kBigInteger:
      return State::BigInteger{value.big_integer()};
    case Value::kReal:
      return value.real();
    case Value::kComplex:
      return std::complex(std::bit_cast<double>(value.complex().real()),
                          std::bit_cast<double>(value.complex().imaginary()));
    case Value::kText:
      return value.text();
    case Value::kData:
      return State::Bytes{value.data()};
    case Value::kArray:
      return decode(value.array());
    case Value::kList:
      return decode(value.list());
    case Value::kTuple:
      return State::Tuple{decode(value.tuple())};
    case Value::kDict:
      return pair_up(decode(value.dict()));
    case Value::KIND_NOT_SET:
      break;
  }
  fail("a value is of an unknown kind");
}

template <class Message>
Message parse(std::string_view bytes) {
  check_size(bytes.size());
  Message message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    fail("its values are malformed");
  return message;
}

}  // namespace

std::string encode_value(const State& value) {
  Value message;
  std::visit(Encoder{message}, value.content());
  check_size(message.ByteSizeLong());
  return message.SerializeAsString();
}

State decode_value(std::string_view bytes) { return decode(parse<Value>(bytes)); }

std::string encode_values(const std::vector<StoredValue>& values) {
  stored::Values message;
  for (const StoredValue& value : values) {
    stored::Values::Entry& entry = *message.add_entries();
    entry.set_name(value.name);
    for (const Step& step : value.path) {
      stored::Values::Step& added = *entry.add_path();
      added.set_kind(static_cast<std::uint32_t>(step.kind));
      added.set_key(step.key);
    }
    entry.set_value(value.encoded);
    entry.set_num_ranks(value.num_ranks);
    for (const auto& [rank, encoded] : value.by_rank) {
      stored::Values::Own& own = *entry.add_by_rank();
      own.set_rank(rank);
      own.set_value(encoded);
    }
  }
  check_size(message.ByteSizeLong());
  return message.SerializeAsString();
}

std::vector<StoredValue> decode_values(std::string_view bytes) {
  std::vector<StoredValue> values;
  const auto message = parse<stored::Values>(bytes);
  for (const stored::Values::Entry& entry : message.entries()) {
    check_tensor_name("a value", entry.name());
    StoredValue& value =
        values.emplace_back(StoredValue{entry.name(), {}, entry.value(), entry.num_ranks()});
    if (entry.path_size() > limits::kStateDepth) fail("{} is nested too deep", quote(value.name));
    for (const stored::Values::Step& step : entry.path()) {
      if (step.kind() > static_cast<std::uint32_t>(Step::Kind::kTuple))
        fail("{} is in a container of an unknown kind", quote(value.name));
      value.path.push_back({static_cast<Step::Kind>(step.kind()), step.key()});
    }
    for (const stored::Values::Own& own : entry.by_rank()) value.by_rank[own.rank()] = own.value();
  }
  return values;
}

void read_values(Catalog& catalog) {
  if (!catalog.values_file) return;
  const StoredTensor& file = *catalog.values_file;
  const std::vector<char> bytes = read_whole<char>(catalog, file, DType::kUInt8);
  try {
    catalog.values = decode_values({bytes.data(), bytes.size()});
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("cannot use {}: {}", quote_path(catalog.path_of(file.shards[0].file)),
                          error.what());
  }
}

void write_values(Catalog& catalog, std::size_t number, std::string_view generation) {
  if (catalog.values.empty()) return;
  const std::string bytes = encode_values(catalog.values);
  Catalog own{.folder = catalog.folder, .files = {{shard_name(number, generation)}}};
  own.tensors = {
      StoredTensor::whole(std::string(kValuesName), DType::kUInt8, {std::ssize(bytes)}, {})};
  const auto fetch = [&](std::span<Window> batch, std::int64_t /*buffer_bytes*/) {
    for (Window& window : batch) window.data = bytes.data() + window.bytes.start;
    return Arrival();
  };
  write_files(own, {0}, fetch, [](std::int64_t /*bytes*/) {});
  own.tensors[0].shards[0].file = catalog.files.size();
  catalog.files.push_back(std::move(own.files[0]));
  catalog.values_file = std::move(own.tensors[0]);
}

}  // namespace shardmesh::checkpoint
