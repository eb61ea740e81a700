"""Saves and loads JAX's pytrees."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding

import shardmesh as sm
from shardmesh import _names
from shardmesh._checkpoint import Path, Ranks

_IMPLEMENTATION = ".key_implementation"


def save(directory: Path, tree: Any, *, ranks: Ranks = "all", **options: Any) -> None:
    """`shardmesh.save` for a pytree. A leaf's name is its path, joined by dots.

    Every process calls it. A typed random key is stored as its data, and its implementation's name.
    """
    sm.save(directory, _to_state(tree), ranks=ranks, **options)


def save_async(
    directory: Path, tree: Any, *, ranks: Ranks = "all", **options: Any
) -> sm.PendingSave:
    """`save` in the background. The arrays may be donated as soon as it returns."""
    return sm.save_async(directory, _to_state(tree), ranks=ranks, **options)


def load(path: Path, like: Any, *, ranks: Ranks = "all", **options: Any) -> Any:
    """A new pytree with the structure, dtypes and shardings of `like`, and the stored values.

    `like` may have a `jax.ShapeDtypeStruct` for an array. Leaves that are not read stay as given.
    """
    leaves, structure = _flatten(like)
    wanted = {name: _layout_for(leaf) if _is_array(leaf) else leaf for name, leaf in leaves.items()}
    wanted |= {name + _IMPLEMENTATION: None for name, leaf in leaves.items() if _is_key(leaf)}
    loaded = sm.load(path, wanted, ranks=ranks, **options)
    return structure.unflatten(_restore(name, leaf, loaded) for name, leaf in leaves.items())


def _flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    from shardmesh.jax import _check_job

    _check_job()
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    leaves: dict[str, Any] = {}
    for path, leaf in pairs:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in leaves:
            raise sm.InvalidArgumentError(f"JAX: two leaves have the name {name!r}; rename one")
        leaves[name] = leaf
    return leaves, structure


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray)


def _is_key(leaf: Any) -> bool:
    return _is_array(leaf) and bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _to_state(tree: Any) -> dict[str, Any]:
    from shardmesh.jax import from_array

    state: dict[str, Any] = {}
    for name, leaf in _flatten(tree)[0].items():
        if _is_key(leaf):
            state[name] = from_array(jax.random.key_data(leaf))
            state[name + _IMPLEMENTATION] = str(jax.random.key_impl(leaf))
        elif isinstance(leaf, np.ndarray):
            state[name] = sm.pack([leaf], _names.own_device("CPU", 0))
        else:
            state[name] = from_array(leaf) if isinstance(leaf, jax.Array) else leaf
    return state


def _stored_form(leaf: Any) -> Any:
    """With the shape and the dtype of what is stored for an array."""
    return jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf


def _layout_for(leaf: Any) -> sm.Layout:
    from shardmesh.jax import from_sharding

    if isinstance(leaf, np.ndarray):
        return _names.own_device("CPU", 0)
    sharding = leaf.sharding or SingleDeviceSharding(jax.local_devices()[0])
    return from_sharding(sharding, _stored_form(leaf).shape)


def _restore(name: str, leaf: Any, loaded: dict[str, Any]) -> Any:
    from shardmesh.jax import to_array

    if name not in loaded or not _is_array(leaf):
        return loaded.get(name, leaf)
    tensor, form = loaded[name], _stored_form(leaf)
    if tensor.shape != form.shape:
        raise sm.InvalidArgumentError(
            f"load: tensor {name!r} has shape {tensor.shape} in the checkpoint, but its leaf has "
            f"shape {form.shape}; make them equal"
        )
    if tensor.dtype != form.dtype.name:
        tensor = sm.relayout(tensor, tensor.layout, dtype=form.dtype)
    if isinstance(leaf, np.ndarray):
        return tensor.numpy()
    array = to_array(
        tensor, leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else None
    )
    if _is_key(leaf):
        array = jax.random.wrap_key_data(array, impl=loaded[name + _IMPLEMENTATION])
        if array.dtype != leaf.dtype:
            raise sm.InvalidArgumentError(
                f"load: {name!r} is a {array.dtype}, but its leaf is a {leaf.dtype}; give that"
            )
    return array
