"""Ranks that each have their own part of the state, and share the reading."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from checkpoints import (
    assert_holds,
    assert_no_litter,
    bytes_read,
    disk_fault,
    error_of,
    read_whole,
    shard_files,
    warnings_of,
)
from every_link import LINKS, run_on, start
from ranks import meet, run_ranks

import shardmesh as sm

WHOLE = np.arange(12 * 8, dtype=np.float32).reshape(12, 8)


def on(clients, array, splits=(None, None)):
    return sm.distribute(
        array, sm.Layout(splits, sm.create_mesh({"x": len(clients)}, clients=clients))
    )


def stages_with_their_own_tensors(root):
    sm.initialize()
    rank = sm.client_id()
    stage = rank // 2
    pair = [2 * stage, 2 * stage + 1]
    own = {
        "ab"[stage]: on(pair, WHOLE + stage, ["x", None]),
        "embedding": on(pair, WHOLE - 1, ["x", None]),
        f"view{stage}": on(pair, WHOLE, [None, "x"])[stage:],
    }
    sm.save(Path(root, "nested"), {"model": own, "layers": {stage: 1}})
    sm.save_async(Path(root, "flat"), own, ranks="all").wait()
    assert sm.load(Path(root, "nested"), out={"layers": None}) == {"layers": {0: 1, 1: 1}}
    out = {name: on(pair, 0 * WHOLE, [None, "x"]) for name in ("ab"[stage], "embedding")}
    sm.load(Path(root, "flat"), out=out, ranks="all")
    np.testing.assert_array_equal(out["ab"[stage]].numpy(), WHOLE + stage)

    with disk_fault(1 if rank == 3 else -1, "full"):
        full = error_of(sm.save, Path(root, "full"), {"model": own})
    return [
        full,
        error_of(sm.save, root, {"m": {"w": on(pair, WHOLE[stage:])}}),
        error_of(sm.save, root, {"m": {} if rank == 1 else out}),
        error_of(sm.save, root, {"seed": sm.PerRank(1) if rank else 1}),
    ]


@pytest.mark.usefixtures("faulty_disk")
def test_each_stage_passes_only_what_it_holds(tmp_path):
    for full, shapes, lacking, kinds in run_ranks(stages_with_their_own_tensors, 4, str(tmp_path)):
        assert "No space left" in full
        assert "'m.w' is float32 (12, 8) on rank 0, but float32 (11, 8) on rank 2" in shapes
        assert "rank 0 has tensor 'm.a' on a mesh with rank 1, which was not given it" in lacking
        assert "'seed' is a PerRank on some ranks" in kinds
    both = {"a": WHOLE, "b": WHOLE + 1, "embedding": WHOLE - 1, "view0": WHOLE, "view1": WHOLE[1:]}
    assert_holds(tmp_path / "flat", both)
    assert_holds(tmp_path / "nested", {f"model.{name}": array for name, array in both.items()})
    assert sum(f.stat().st_size for f in shard_files(tmp_path / "flat")) < 5 * WHOLE.nbytes + 1600
    assert os.listdir(tmp_path / "full") == []


def stages_that_do_not_say_so(root):
    sm.initialize()
    rank, heard = sm.client_id(), []
    for late in (None, 0, 2):
        folder = Path(root, f"late-{late}")
        time.sleep(0.3 * (rank == late))
        heard += warnings_of(sm.save, folder, {"abc"[rank]: on([rank], WHOLE + rank)})
        sm.barrier()
        assert_holds(folder, {"a": WHOLE, "b": WHOLE + 1, "c": WHOLE + 2})
        assert_no_litter(folder)
        sm.barrier()
    # The folder now shows that they belong together.
    with disk_fault(1 if rank == 2 else -1, "full"):
        assert "No space" in error_of(sm.save, folder, {"abc"[rank]: on([rank], -WHOLE)})
    assert_holds(folder, {"a": WHOLE, "b": WHOLE + 1, "c": WHOLE + 2})
    for _ in range(2):
        assert not warnings_of(sm.save, folder, {"abc"[rank]: on([rank], -WHOLE)})
    assert_holds(folder, dict.fromkeys("abc", -WHOLE))
    sm.barrier()
    if rank == 1:  # One that has it all needs nobody.
        sm.save(folder, {name: on([1], WHOLE) for name in "abc"})
    clash = warnings_of(sm.save, Path(root, "clash"), {"w": on([rank], WHOLE + rank)})
    return heard + clash


@pytest.mark.usefixtures("faulty_disk")
def test_flat_saves_of_stages_to_one_folder_make_one_checkpoint(tmp_path):
    heard = [text for own in run_ranks(stages_that_do_not_say_so, 3, str(tmp_path)) for text in own]
    assert sum("held only theirs" in text for text in heard) == 2 * 3
    assert sum("replaces their 'w'" in text for text in heard) == 2
    assert all("ranks='all'" in text for text in heard)


def replicas_that_differ(folder):
    sm.initialize()
    rank = sm.client_id()
    everywhere = sm.Layout([None], sm.create_mesh({"x": 3}))

    def own(array):
        return sm.pack([array], everywhere)

    late = np.zeros(1 << 17, np.float32)
    late[-1] = rank
    state = {f"mean{k}": own(np.full(4, rank + k)) for k in range(3)} | {"late": own(late)}
    state |= {"plain": on([rank], WHOLE + rank), "same": own(np.ones(4)), "loss": 0.5 + rank}
    heard = warnings_of(sm.save, folder, state)
    stored = read_whole(folder)
    assert [stored[f"mean{k}"][0] for k in range(3)] == [0, 1, 2]
    assert (stored["late"][-1], stored["plain"][0, 0]) == (0, 0)
    assert sm.load(folder, out={"loss": 0}) == {"loss": 0.5}
    sm.barrier()
    assert not warnings_of(sm.save, folder, {"late": own(late)})
    return heard + warnings_of(sm.save, folder, {"late": own(late)}, check_replicas=True)


def test_replicas_that_differ_are_named_and_the_first_ranks_are_kept(tmp_path):
    for tensors, values, in_full in run_ranks(replicas_that_differ, 3, str(tmp_path)):
        assert "the replicas of 'mean0', 'mean1', 'mean2' and 'plain' differ" in tensors
        assert "the ranks differ in 'loss'" in values
        assert "the replicas of 'late' differ" in in_full


def own_values(folder, saves):
    sm.initialize()
    rank = sm.client_id()
    if saves:
        sm.save(folder, {"data": {"seed": sm.PerRank(np.arange(rank + 1)), "epoch": 2}})
        return sm.load(folder, out={"data": None})["data"]["seed"].value.tolist()
    state = {"data": {"seed": sm.PerRank(rank), "epoch": 0}}
    error = error_of(sm.load, folder, out=state)
    assert "1 missing: 'data.seed'" in warnings_of(sm.load, folder, out=state, strict=False)[0]
    assert state == {"data": {"seed": sm.PerRank(rank), "epoch": 2}}
    return error


def test_each_rank_gets_its_own_value_back_in_a_job_of_the_same_size(tmp_path):
    assert run_ranks(own_values, 2, str(tmp_path), True) == [[0], [0, 1]]
    for error in run_ranks(own_values, 3, str(tmp_path), False):
        assert "'data.seed' is a PerRank from a job of size 2, and this one has size 3" in error


def tied_with_an_empty_shard(folder):
    sm.initialize()
    short = WHOLE[:2]  # The last rank has none of it.
    tied = on([0, 1, 2], short, ["x", None])
    sm.save(folder, {"embed": tied, "head": tied, "other": on([0, 1, 2], short + 1, ["x", None])})
    out = on([0, 1, 2], 0 * short, ["x", None])
    sm.load(folder, out={"embed": out, "head": out, "absent": out})
    np.testing.assert_array_equal(out.numpy(), short)
    return error_of(sm.load, folder, out={"embed": out, "other": out})


def test_a_tie_holds_where_some_ranks_have_no_element(tmp_path):
    assert all("differ in" in e for e in run_ranks(tied_with_an_empty_shard, 3, str(tmp_path)))
    assert_holds(tmp_path, {"embed": WHOLE[:2], "head": WHOLE[:2], "other": WHOLE[:2] + 1})


SHAPES = [(1, 700, 300), (5, 40), (2050, 1028), (64,), (3, 100_000), (9000, 8200)]


def read_once(link, folder):
    device_type = start(link)
    line, grid = (sm.create_mesh(axes, device_type) for axes in ({"x": 4}, {"x": 2, "y": 2}))

    def make(k, layout):
        return sm.random_uniform(SHAPES[k], "float32", layout, seed=k)

    def layouts(mesh, dim, axis):
        return {
            f"t{k}": sm.Layout([axis if d == dim % len(s) else None for d in range(len(s))], mesh)
            for k, s in enumerate(SHAPES)
        }

    sm.save(folder, {n: make(k, lay) for k, (n, lay) in enumerate(layouts(line, 0, "x").items())})
    counts = []
    for wanted in (layouts(line, -1, "x"), layouts(grid, 0, "y"), layouts(grid, -1, "x")):
        loaded, count = bytes_read(lambda: sm.load(folder, wanted))  # noqa: B023
        for k, tensor in enumerate(loaded.values()):
            expected = sm.unpack(make(k, tensor.layout))[0].numpy()
            assert np.array_equal(sm.unpack(tensor)[0].numpy(), expected)
        counts.append(count)
    meet(4)
    if sm.client_id() == 0:
        with open(shard_files(folder)[3], "r+b") as stream:
            stream.seek(-8, os.SEEK_END)
            stream.write(b"damaged!")
    meet(4)
    assert "do not match their checksum" in error_of(sm.load, folder, wanted)
    sm.barrier()
    return counts


@pytest.mark.parametrize("link", [link for link in LINKS if link != "store"])
def test_columns_and_replicas_are_read_once_in_all(tmp_path, link):
    counts = run_on(link, read_once, 4, str(tmp_path))
    if counts[0][0] is None:
        pytest.skip("this kernel does not count what a process reads")
    size = 4 * sum(np.prod(shape) for shape in SHAPES)
    assert (np.sum(counts, 0) < 1.02 * size).all()
    assert np.max(counts) < 0.3 * size
