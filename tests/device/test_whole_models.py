"""Cases from public reports about real models, each at its smallest."""

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm


def rows(count, device_type="CPU", **split):
    return sm.Layout([sm.Split("x", **split), None], sm.create_mesh({"x": count}, device_type))


def numbered(count, layout):
    """Row i holds i + 1."""
    return sm.distribute(np.arange(1, count + 1, dtype=np.float32)[:, None].repeat(3, 1), layout)


def first_column(tensor):
    return tensor.numpy()[:, 0].tolist()


def held_rows(tensor):
    return [(component.numpy()[:, 0] - 1).tolist() for component in sm.unpack(tensor)]


@pytest.mark.parametrize(("stored", "wanted"), [(10, 12), (12, 16), (12, 10)])
def test_a_padded_vocabulary(stored, wanted, device_type):
    embedding = numbered(stored, rows(2, device_type))
    result = sm.relayout(sm.pad(embedding[:10], [(0, wanted - 10), (0, 0)]), rows(4, device_type))
    assert first_column(result) == [*range(1, 11), *[0] * (wanted - 10)]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_qkv_stored_group_by_group(ranks, device_type):
    groups = sm.reshape(numbered(16, rows(ranks, device_type)), (2, 8, 3))
    parts = [sm.reshape(groups[:, a:b], (-1, 3)) for a, b in [(0, 4), (4, 6), (6, 8)]]
    q, k, v = (held_rows(t) for t in sm.relayout(parts, rows(2, device_type)))
    assert (q, k, v) == ([[0, 1, 2, 3], [8, 9, 10, 11]], [[4, 5], [12, 13]], [[6, 7], [14, 15]])


def test_uneven_grouped_heads(device_type):
    layout = rows(2, device_type, segments=[576, 192, 192], block=[192, 64, 64])
    parts = sm.unfuse(numbered(960, layout), 0)
    assert [[len(held) // 64 for held in held_rows(p)] for p in parts] == [[6, 3], [2, 1], [2, 1]]
    assert first_column(parts[2]) == list(range(769, 961))


def test_a_cut_of_a_cut(device_type):
    mesh = sm.create_mesh({"tp": 2, "dp": 3}, device_type)
    ranges = [[(0, 2)], [(2, 3), (6, 7)], [(7, 9)], [(3, 5)], [(5, 6), (9, 10)], [(10, 12)]]
    again = sm.Layout([sm.Split(("tp", "dp"), ranges=ranges), None], mesh)
    fused = numbered(12, rows(2, device_type, segments=[6, 6]))
    assert held_rows(sm.relayout(fused, again))[:3] == [[0, 1], [2, 6], [7, 8]]


def experts_on_two_ranks(folder):
    sm.initialize()
    homes = [sm.Layout([None, None], sm.create_mesh({"x": 1}, clients=[e // 2])) for e in range(4)]
    values = np.arange(24.0).reshape(4, 2, 3)
    experts = [sm.distribute(value, home) for value, home in zip(values, homes, strict=True)]

    stacked = sm.relayout(sm.stack(experts), sm.Layout([None, None, "x"], sm.create_mesh({"x": 2})))
    np.testing.assert_array_equal(stacked.numpy(), values)
    sm.relayout(stacked[::-1], out=sm.stack(experts))
    sm.save(folder, {"experts": sm.stack(experts)})
    return [component.numpy()[0, 0] for expert in experts for component in sm.unpack(expert)]


def test_stacked_experts(tmp_path):
    assert run_ranks(experts_on_two_ranks, 2, str(tmp_path), launcher="directory") == [
        [18, 12],
        [6, 0],
    ]
    loaded = sm.load(tmp_path, {"experts": sm.Layout("x=1:[_,_,_]")})["experts"]
    np.testing.assert_array_equal(loaded.numpy(), np.arange(24.0).reshape(4, 2, 3)[::-1])


def test_a_flat_buffer_goes_to_its_parameters_in_one_step(device_type):
    mesh = sm.create_mesh({"x": 4}, device_type)
    values = np.arange(72, dtype=np.float32)  # The last 2 are padding.
    flat = sm.distribute(values, sm.Layout(["x"], mesh))
    layouts = [sm.Layout(splits, mesh) for splits in ([None, "x"], [None], ["x", None])]
    shapes = [(5, 7), (5,), (6, 5)]
    parameters = [sm.empty(s, "float32", layout) for s, layout in zip(shapes, layouts, strict=True)]

    launches = sm.stats()["launches"]
    sm.relayout(flat[:70], out=sm.concat([sm.reshape(p, -1) for p in parameters]))
    assert sm.stats()["launches"] == launches + 1
    for parameter, expected in zip(parameters, np.split(values[:70], [35, 40]), strict=True):
        np.testing.assert_array_equal(parameter.numpy().ravel(), expected)
