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
  module.def("save", &save_now, "directory"_a, "tensors"_a, py::kw_only(), "dtype"_a = py::none(),
             "stream"_a = py::none(), "progress"_a = true, "ranks"_a = py::none(),
             "check_replicas"_a = false,
             R"doc(
Replaces a folder's checkpoint with nested tensors and plain values, or leaves it as it was.

Pending reductions are resolved first, in new device memory. So is a cyclic split of over 65,536
blocks, which is stored as a plain split. A view is first copied to host memory. Subclasses are
stored as their base types: an IntEnum as its integer, a named tuple as a tuple.

Args:
    directory: On a file system that all ranks share. Other files in it are left alone.
    tensors: Nested dicts, lists and tuples. The outermost dict has text keys, and the others
        may have integers too. A leaf is a DTensor, a View, a Quantized, a `PerRank`, or a plain
        value: None, a bool, a number, text, bytes or a NumPy scalar.
    dtype: Casts the floating-point tensors, except quantised codes and their scales.
    stream: The tensors are read after its work.
    progress: True draws a bar on a terminal after half a second. A function is called with this
        process's bytes done and in all, and may raise to stop the call.
    ranks: "all", or the ranks that make the call besides those that hold a device of its
        meshes. By default every rank saves nested state or plain values, and only the holders
        save a flat dict of tensors.
    check_replicas: Compares replicas in full. Otherwise those over 256 KiB are compared by
        their first 4 KiB. One name on several meshes counts as replicas.
)doc");
  py::class_<PendingSave>(module, "PendingSave", "A save that goes on in the background.")
      .def("done", &PendingSave::done, "Whether it has ended, in whatever way.")
      .def("wait", &PendingSave::wait, WithoutGil(),
           "Returns when the checkpoint is committed, or raises the save's error.");
  module.def("save_async", &save_later, "directory"_a, "tensors"_a, py::kw_only(),
             "dtype"_a = py::none(), "stream"_a = py::none(), "ranks"_a = py::none(),
             "check_replicas"_a = false,
             R"doc(
Takes a snapshot in host memory, and saves it in the background. The options are `save`'s.

The call waits for the slowest rank, and in a job for the work on the stream. From a GPU, the
snapshot is only queued on that stream, into pinned memory. Up to four threads then write it, in
a channel of their own. Its memory is kept for the next call, until `empty_cache()`.
)doc");
  module.def("load", &load_nested, "path"_a, "layouts"_a = py::none(), py::kw_only(),
             "out"_a = py::none(), "strict"_a = true, "select"_a = py::none(),
             "rename"_a = py::none(), "dtype"_a = py::none(), "stream"_a = py::none(),
             "progress"_a = true, "ranks"_a = py::none(),
             R"doc(
Reads a checkpoint, a safetensors file, or a folder of Hugging Face or of DCP, into any layouts.

It reads what the state asks for. A part of the state that has no tensor is replaced by what is
stored under its name, so None can stand for it. A dict of plain values must find its own keys,
and gains the other stored ones. A `PerRank` counts as missing in a job of another size. Tied
destinations need only one of their names to be stored; if several are, they must be equal.

Args:
    path: A folder, a .safetensors file or a .json weight map. Symbolic links are followed.
    layouts: State with a Layout in place of each tensor, or `Rules` for all the stored tensors.
    out: State whose tensors are filled, in their own layouts, strides and dtypes. Its dicts and
        lists are updated in place. Tensors may be tied, but may not otherwise overlap.
    strict: A name that is not stored is an error, before anything is written. With False, that
        leaf stays as it is, or is dropped if it is a Layout. The call then warns, and a dict
        comes back as a `Loaded`.
    select: One pattern or several, as in `Rules`, for the stored names to read. The rest of the
        state is left alone.
    rename: A dict from stored names to new ones, in which the first match decides. Each `*`
        carries the shortest text that it matches, as in `{"model.*": "*"}`. Scales follow their
        weight.
    dtype: Casts the floating-point tensors, and dequantises quantised ones.
    progress: As for `save`.
    ranks: "all", or the ranks that make the call besides those that hold a device of its
        meshes.
)doc");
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
      R"doc(
Checks every checksum, and returns a message for each damaged file.

Of other systems' files it reads only the headers, and a fault there raises.
)doc");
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
      R"doc(
Merges a checkpoint into one .safetensors file, or into a Hugging Face folder.

It uses one process and no device, and leaves plain values out. It keeps the files'
`__metadata__`, and adds "format": "pt" if that is missing. A pipeline of diffusers is exported
model by model. `select`, `rename`, `dtype` and `progress` are as for `load`.

If the source has a config.json, a folder also gets that, the tokenizer's files and the model's
code, unless it has files of those names. A copied config states the new dtype after a cast, and
loses its `quantization_config` after dequantising.

The weights are replaced at one stroke. If the usual names, such as
model-00001-of-00002.safetensors, are in use, the new files get a suffix. A killed export to a
single file leaves a `*.partial` beside it.
)doc");
  module.def("export_quantized", &export_model, "path"_a, "destination"_a, "format"_a,
             py::kw_only(), "block"_a = py::none(), "power_of_two"_a = false,
             "recipe"_a = py::none(), "precision"_a = "float32", "dtype"_a = py::none(),
             "max_file_bytes"_a = kDefaultFileBytes, "progress"_a = true,
             R"doc(
Writes a Hugging Face folder with quantised linear layers, and returns their names.

It needs no device, and holds the codes of one weight at a time. It quantises the matrices of
layers named `*_proj`, `*_proj_*`, `w1` to `w3`, `wq`, `wk`, `wv`, `wo`, `fc1`, `fc2`, `dense`,
`dense_*` or `query_key_value`. It leaves GPT-2's `c_proj`, and experts that are stacked in one
tensor. The config gains a `quantization_config` that lists the other matrices as not converted.
If the source has no config.json, put one in the destination first.

Args:
    block: The default is the largest of 128, 64, 32 and 16 that divides all those matrices,
        since transformers cannot dequantise a short block. Weights that a given block does not
        divide stay as they are.
)doc");
}

}  // namespace shardmesh::python
