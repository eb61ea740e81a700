// Saving, loading and converting checkpoints.

#include "shardmesh/checkpoint/checkpoint.h"

#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/cluster.h"
#include "shardmesh/pybind/rules.h"
#include "shardmesh/pybind/state.h"

namespace shardmesh::python {
namespace {

std::string to_path(py::handle value, std::string_view what) {
  const py::module_ os = py::module_::import("os");
  if (!py::isinstance<py::str>(value) && !py::isinstance<py::bytes>(value) &&
      !py::isinstance(value, os.attr("PathLike"))) {
    refuse_type(value, what, "a path");
  }
  return os.attr("fsencode")(value).cast<std::string>();
}

/// They must not outlive `progress`.
CheckpointOptions to_options(py::handle dtype, py::handle stream, py::handle progress) {
  CheckpointOptions options{dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype)),
                            to_streams(stream), progress.is(py::bool_(true))};
  if (py::isinstance<py::bool_>(progress)) return options;
  if (PyCallable_Check(progress.ptr()) == 0) {
    refuse_type(progress, "progress", "True, False, or a function of (done, total)");
  }
  options.on_progress = [progress](std::int64_t done, std::int64_t total) {
    const HeldGil gil;
    progress(done, total);
  };
  return options;
}

void set_names(CheckpointOptions& options, py::handle select, py::handle rename) {
  if (!select.is_none()) options.select = to_names(select, "select");
  if (!select.is_none() && options.select.empty()) fail("select is empty; give a pattern, or None");
  if (rename.is_none()) return;
  if (!py::hasattr(rename, "keys"))
    refuse_type(rename, "rename", "a dict from stored names to new");
  for (const py::handle from : rename.attr("keys")())
    options.rename.emplace_back(to_name(from, "rename"), to_name(rename[from], "rename"));
}

CheckpointOptions to_reading_options(py::handle dtype, py::handle select, py::handle rename,
                                     py::handle progress) {
  CheckpointOptions options = to_options(dtype, py::none(), progress);
  set_names(options, select, rename);
  options.on_warning = [](const std::string& text) {
    const HeldGil gil;
    checkpoint_helper("warn")(text);
  };
  return options;
}

std::vector<int> to_ranks(py::handle ranks) {
  if (ranks.is_none()) return {};
  const bool all = py::isinstance<py::str>(ranks) && ranks.equal(py::str("all"));
  std::vector<int> numbers(all ? num_clients() : 0);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (all) return numbers;
  if (py::isinstance<py::str>(ranks)) refuse_type(ranks, "ranks", "'all', or a list of ranks");
  for (const std::int64_t rank : to_dims(ranks, "ranks"))
    numbers.push_back(static_cast<int>(std::clamp<std::int64_t>(rank, INT_MIN, INT_MAX)));
  return numbers;
}

/// Warns only afterwards, since a warning may be an exception, which the other ranks would not see.
template <class Save>
py::object run_save(std::string_view operation, py::handle directory, py::handle nested,
                    CheckpointOptions options, py::handle ranks, bool check_replicas, Save save) {
  const std::string path = to_path(directory, fmt::format("{}: directory", operation));
  const State state = to_state(nested, fmt::format("{}: state", operation), Leaves::kViews);
  std::vector<std::string> warnings;
  options.ranks = to_ranks(ranks);
  options.check_replicas = check_replicas;
  options.on_warning = [&](const std::string& text) { warnings.push_back(text); };
  py::object result = py::cast(without_gil([&] { return save(path, state, options); }));
  for (const std::string& text : warnings) checkpoint_helper("warn")(text);
  return result;
}

py::object save_now(py::handle directory, py::handle state, py::handle dtype, py::handle stream,
                    py::handle progress, py::handle ranks, bool check_replicas) {
  return run_save("save", directory, state, to_options(dtype, stream, progress), ranks,
                  check_replicas, [](const auto&... arguments) {
                    save_state(arguments...);
                    return std::monostate();
                  });
}

py::object save_later(py::handle directory, py::handle state, py::handle dtype, py::handle stream,
                      py::handle ranks, bool check_replicas) {
  return run_save("save_async", directory, state, to_options(dtype, stream, py::bool_(false)),
                  ranks, check_replicas,
                  [](const auto&... arguments) { return save_async(arguments...); });
}

py::object load_nested(py::handle source, py::handle layouts, py::handle out, bool strict,
                       py::handle select, py::handle rename, py::handle dtype, py::handle stream,
                       py::handle progress, py::handle ranks) {
  const std::string path = to_path(source, "load: path");
  CheckpointOptions options = to_options(dtype, stream, progress);
  set_names(options, select, rename);
  options.strict = strict;
  options.ranks = to_ranks(ranks);
  if (layouts.is_none() == out.is_none()) {
    fail("load: give either layouts, as a dict or Rules, or the tensors to fill as out");
  }
  if (py::isinstance<Rules>(layouts)) {
    const auto rules = layouts.cast<Rules>();
    const py::object tensors = py::cast(without_gil([&] { return load(path, rules, options); }));
    return strict ? tensors : checkpoint_helper("report")(tensors, py::list(), py::list());
  }
  const bool in_place = !out.is_none();
  State state = in_place ? to_state(out, "load: out", Leaves::kViews)
                         : to_state(layouts, "load: layouts", Leaves::kLayouts);
  const LoadedState loaded =
      without_gil([&] { return load_state(path, std::move(state), options); });
  const py::object result = from_state(loaded.state, in_place ? out : layouts, in_place);
  return strict ? result : checkpoint_helper("report")(result, loaded.missing, loaded.unexpected);
}

/// The tensors' records by name, and the values' names.
py::tuple list_checkpoint(py::handle source, py::handle select, py::handle rename) {
  const std::string path = to_path(source, "inspect_checkpoint: path");
  const CheckpointOptions options =
      to_reading_options(py::none(), select, rename, py::bool_(false));
  const CheckpointInfo info = without_gil([&] { return inspect_checkpoint(path, options); });
  const py::object record = checkpoint_helper("TensorInfo");
  py::dict tensors;
  for (const auto& [key, tensor] : info.tensors)
    tensors[py::str(key)] = record(to_tuple(tensor.shape), tensor.dtype_name);
  return py::make_tuple(tensors, info.values);
}

std::vector<std::string> export_model(py::handle source, py::handle destination,
                                      const std::string& format, py::handle block,
                                      bool power_of_two, const std::optional<std::string>& recipe,
                                      py::handle precision, py::handle dtype,
                                      py::handle max_file_bytes, py::handle progress) {
  const std::string from = to_path(source, "export_quantized: path");
  const std::string to = to_path(destination, "export_quantized: destination");
  const std::int64_t most = to_integer(max_file_bytes, "export_quantized: max_file_bytes");
  const QuantizedOptions quantized =
      to_quantized_options("export_quantized", block, power_of_two, recipe, precision, py::none());
  const CheckpointOptions options = to_options(dtype, py::none(), progress);
  return without_gil([&] { return export_quantized(from, to, format, quantized, options, most); })
      .quantized;
}

void translate_checkpoint_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const CheckpointError& error) {
    py::set_error(py::module_::import("shardmesh._errors").attr("CheckpointError"), error.what());
  }
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::register_local_exception_translator(translate_checkpoint_error);
  bind_rules(module);
  module.def(
      "save", &save_now, "directory"_a, "tensors"_a, py::kw_only(), "dtype"_a = py::none(),
      "stream"_a = py::none(), "progress"_a = true, "ranks"_a = py::none(),
      "check_replicas"_a = false,
      "Replaces a folder's checkpoint with nested DTensors and plain values, or leaves it as "
      "it was.");
  py::class_<PendingSave>(module, "PendingSave", "A save that goes on in the background.")
      .def("done", &PendingSave::done, "Whether it has ended, in whatever way.")
      .def("wait", &PendingSave::wait, WithoutGil(),
           "Returns when the checkpoint is committed, or raises the save's error.");
  module.def("save_async", &save_later, "directory"_a, "tensors"_a, py::kw_only(),
             "dtype"_a = py::none(), "stream"_a = py::none(), "ranks"_a = py::none(),
             "check_replicas"_a = false,
             "Takes a snapshot in host memory, and saves it in the background.");
  module.def("load", &load_nested, "path"_a, "layouts"_a = py::none(), py::kw_only(),
             "out"_a = py::none(), "strict"_a = true, "select"_a = py::none(),
             "rename"_a = py::none(), "dtype"_a = py::none(), "stream"_a = py::none(),
             "progress"_a = true, "ranks"_a = py::none(),
             "Reads a checkpoint, a safetensors file, or a folder of Hugging Face or of "
             "torch.distributed.checkpoint, into any layouts.");
  module.def("list_checkpoint", &list_checkpoint, "path"_a, "select"_a, "rename"_a,
             "`inspect_checkpoint`, and the names of the plain values.");
  module.def(
      "inspect_checkpoint",
      [](py::handle source, py::handle select, py::handle rename) -> py::object {
        return list_checkpoint(source, select, rename)[0];
      },
      "path"_a, py::kw_only(), "select"_a = py::none(), "rename"_a = py::none(),
      "Each tensor's shape and dtype, by name.");
  module.def(
      "verify_checkpoint",
      [](py::handle source, py::handle progress) {
        const std::string path = to_path(source, "verify_checkpoint: path");
        const CheckpointOptions options = to_options(py::none(), py::none(), progress);
        return without_gil([&] { return verify_checkpoint(path, options); });
      },
      "path"_a, py::kw_only(), "progress"_a = true,
      "Checks every checksum, and returns a message for each damaged file.");
  module.def(
      "reshard_checkpoint",
      [](py::handle source, py::handle directory, const Rules& rules, py::handle select,
         py::handle rename, py::handle dtype, py::handle progress) {
        const std::string from = to_path(source, "reshard_checkpoint: path");
        const std::string to = to_path(directory, "reshard_checkpoint: directory");
        const CheckpointOptions options = to_reading_options(dtype, select, rename, progress);
        without_gil([&] { reshard_checkpoint(from, to, rules, options); });
      },
      "path"_a, "directory"_a, "rules"_a, py::kw_only(), "select"_a = py::none(),
      "rename"_a = py::none(), "dtype"_a = py::none(), "progress"_a = true,
      "Saves a copy that is cut as the rules say, using no device.");
  module.def(
      "export_safetensors",
      [](py::handle source, py::handle destination, py::handle select, py::handle rename,
         py::handle dtype, py::handle max_file_bytes, py::handle progress) {
        const std::string from = to_path(source, "export_safetensors: path");
        const std::string to = to_path(destination, "export_safetensors: destination");
        const std::int64_t most = to_integer(max_file_bytes, "export_safetensors: max_file_bytes");
        const CheckpointOptions options = to_reading_options(dtype, select, rename, progress);
        without_gil([&] { export_safetensors(from, to, options, most); });
      },
      "path"_a, "destination"_a, py::kw_only(), "select"_a = py::none(), "rename"_a = py::none(),
      "dtype"_a = py::none(), "max_file_bytes"_a = kDefaultFileBytes, "progress"_a = true,
      "Merges a checkpoint into one .safetensors file, or into a Hugging Face folder.");
  module.def("export_quantized", &export_model, "path"_a, "destination"_a, "format"_a,
             py::kw_only(), "block"_a = py::none(), "power_of_two"_a = false,
             "recipe"_a = py::none(), "precision"_a = "float32", "dtype"_a = py::none(),
             "max_file_bytes"_a = kDefaultFileBytes, "progress"_a = true,
             "Writes a Hugging Face folder with quantised linear layers, and returns their names.");
}

}  // namespace shardmesh::python
