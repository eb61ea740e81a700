"""What a Publisher and its Subscribers promise, in one process."""

import concurrent.futures
import os
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import quantized
from sync_properties import publishing

import shardmesh as sm

W = np.arange(48, dtype=np.float32).reshape(6, 8)


def in_thread(function, *args, **options):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **options)
    pool.shutdown(wait=False)
    return future


def test_each_rank_names_only_what_it_holds(tmp_path):
    stages = [
        {"embed": W, "experts": sm.Part(W[:2] + 100, W.shape, (0, 0))},
        {"head": -W, "experts": sm.Part(W[2:] + 100, W.shape, (2, 0))},
        {},
    ]
    columns = sm.Layout([None, "x"], sm.create_mesh({"x": 3}))
    experts, corner = sm.zeros(W.shape, "bfloat16", columns), np.zeros((2, 3))
    wanted = {"experts": experts, "head": sm.Part(corner, W.shape, (4, 5))}
    with sm.Subscriber(wanted, directory=tmp_path, name="server") as subscriber:
        assert (subscriber.poll(), subscriber.version) == (None, None)
        with publishing(stages, tmp_path, 7) as reports:
            assert subscriber.published() == dict.fromkeys(
                ["embed", "experts", "head"], sm.TensorInfo(W.shape, "float32")
            )
            assert (subscriber.poll(), subscriber.pull(), subscriber.version) == (7, 7, 7)
        assert subscriber.stats() == {"plans": 1, "bytes_by_shared_memory": 48 * 2 + 6 * 4}
    assert reports == [sm.SyncReport(7, ["server"], [], {})] * 3
    np.testing.assert_array_equal(experts.numpy(), (W + 100).astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(corner, -W[4:, 5:])


def test_all_that_does_not_fit_is_listed_before_anything_is_written(tmp_path):
    published = {"good": W, "turned": W, "half": sm.Part(W[:3], W.shape, (0, 0)), "whole": W}
    wanted = {name: np.zeros_like(W) for name in ("good", "absent", "lacking", "half")}
    wanted |= {"turned": np.zeros((8, 6)), "whole": np.zeros(W.shape, np.int32)}
    subscriber = sm.Subscriber(wanted, directory=tmp_path, name="picky")
    with publishing([published], tmp_path) as reports:
        with pytest.raises(sm.InvalidArgumentError) as caught:
            subscriber.pull()
        assert not any(array.any() for array in wanted.values())
        assert subscriber.version is None
    for name in ("absent", "lacking", "half", "turned", "whole"):
        assert f"'{name}'" in str(caught.value)
    assert "'half'[3:6, 0:8]" in str(caught.value)
    assert reports[0].failed == ["picky"]
    assert "'absent'" in reports[0].reasons["picky"]


def test_a_gap_matters_only_to_those_who_want_it(tmp_path):
    top = np.zeros((3, 8), np.float32)
    with publishing([{"w": sm.Part(W[:3], W.shape, (0, 0))}], tmp_path):
        sm.Subscriber({"w": sm.Part(top, W.shape, (0, 0))}, directory=tmp_path).pull()
    np.testing.assert_array_equal(top, W[:3])


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
def test_tied_weights_need_one_name(names, tmp_path):
    tied = np.zeros_like(W)
    with publishing([dict.fromkeys(names, W)], tmp_path):
        subscriber = sm.Subscriber({"embed": tied, "head": tied}, directory=tmp_path)
        subscriber.pull()
    np.testing.assert_array_equal(tied, W)
    assert subscriber.stats()["bytes_by_shared_memory"] == W.nbytes


def test_destinations_that_overlap_and_are_not_tied_are_refused(tmp_path):
    array = np.zeros(10)
    with pytest.raises(sm.InvalidArgumentError, match=r"'a'.*'b'|'b'.*'a'"):
        sm.Subscriber({"a": array[:6], "b": array[4:]}, directory=tmp_path)


def test_plans_are_made_once_and_follow_a_change_of_layout(tmp_path):
    source, out = W.copy(), np.zeros_like(W)
    with (
        sm.Publisher({"w": source}, directory=tmp_path) as publisher,
        sm.Subscriber({"w": out}, directory=tmp_path) as subscriber,
    ):

        def sync(version):
            source[:] = W + version
            pulling = in_thread(subscriber.pull)
            assert publisher.publish(version).delivered == [subscriber.name]
            source[:] = -1
            assert pulling.result() == version
            np.testing.assert_array_equal(out, W + version)
            return subscriber.stats()["plans"]

        assert [sync(1), sync(2)] == [1, 1]
        source = np.zeros((8, 6), np.float32).T
        publisher.set_tensors({"w": source})
        assert sync(3) == 1
        halves = [sm.Part(source[at : at + 3], W.shape, (at, 0)) for at in (0, 3)]
        publisher.set_tensors({"w": halves})
        assert [sync(4), sync(4)] == [2, 2]
        out = np.zeros(W.shape, np.float16)
        subscriber.set_tensors({"w": out})
        assert subscriber.version is None
        assert sync(0) == 3


def test_a_snapshot_serves_latecomers_while_the_weights_change(tmp_path):
    source = W + np.float32(0.001)
    with sm.Publisher({"w": source}, directory=tmp_path, dtype="bfloat16") as publisher:
        for version in (1, 2, 3):
            source[:] = W + np.float32(version + 0.001)
            assert publisher.publish(version, snapshot=True) == sm.SyncReport(version, [], [], {})
            source[:] = -1
            for _ in range(2):
                out = np.zeros_like(W)
                with sm.Subscriber({"w": out}, directory=tmp_path, verify=True) as subscriber:
                    assert subscriber.pull() == version
                    assert subscriber.stats()["bytes_by_shared_memory"] == W.size * 2
                np.testing.assert_array_equal(out, W + version)
    assert sm.Subscriber({}, directory=tmp_path).poll() is None


def test_pull_waits_for_something_new_unless_it_names_a_version(tmp_path):
    out = np.zeros_like(W)
    subscriber = sm.Subscriber({"w": out}, directory=tmp_path)
    with sm.Publisher({"w": W}, directory=tmp_path) as publisher:
        publisher.publish(5, snapshot=True)
        assert subscriber.pull() == 5
        out[:] = 0
        assert subscriber.pull(version=5) == 5
        np.testing.assert_array_equal(out, W)
        with pytest.raises(sm.TimeoutError, match="a new version"):
            subscriber.pull(timeout=0.1)
        assert subscriber.version is None
        with pytest.raises(sm.TimeoutError, match="version 6"):
            subscriber.pull(timeout=0.1, version=6)


def test_publish_waits_for_as_many_as_it_is_told_and_no_longer(tmp_path):
    subscribers = [sm.Subscriber({"w": W * 0}, directory=tmp_path, name=name) for name in "ab"]
    with sm.Publisher({"w": W}, directory=tmp_path) as publisher:
        assert publisher.publish(1, timeout=0.05).delivered == []
        assert publisher.publish(1, wait_for=0).delivered == []
        assert subscribers[0].poll() is None
        offering = in_thread(publisher.publish, 2, wait_for=2)
        assert subscribers[1].pull() == 2
        assert not concurrent.futures.wait([offering], 0.2).done
        assert subscribers[0].pull() == 2
        assert offering.result().delivered == ["a", "b"]


def test_a_subscriber_outlives_publishers_in_any_layout(tmp_path):
    out = np.zeros_like(W)
    with sm.Subscriber({"w": out}, directory=tmp_path) as subscriber:
        for life, rows in enumerate([6, 2, 3]):
            pulling = in_thread(subscriber.pull)
            parts = [
                sm.Part(W[at : at + rows] + life, W.shape, (at, 0)) for at in range(0, 6, rows)
            ]
            # A trainer that resumes from a checkpoint repeats version numbers.
            with publishing([{"w": part} for part in parts], tmp_path, 1):
                assert pulling.result() == 1
            np.testing.assert_array_equal(out, W + life)


@pytest.mark.parametrize("in_pull", [False, True])
def test_a_subscriber_lets_go_of_a_publisher_that_has_ended(in_pull, tmp_path):
    def segments():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:shardmesh" in line}

    others = segments()
    with sm.Subscriber({"w": W * 0}, directory=tmp_path, timeout=60) as subscriber:
        with publishing([{"w": W}], tmp_path, 1):
            subscriber.pull()
            shared = segments() - others
            assert shared
            if in_pull:
                pulling = in_thread(subscriber.pull, version=2)
                time.sleep(0.3)
        deadline = time.monotonic() + 10
        while (kept := shared & segments()) and time.monotonic() < deadline:
            time.sleep(0.01)
        with publishing([{"w": W}], tmp_path, 2):
            assert (pulling.result() if in_pull else subscriber.pull()) == 2
    assert not kept


def test_the_ranks_of_a_subscriber_succeed_or_fail_together(tmp_path):
    outs = [np.zeros_like(W), np.zeros_like(W)]
    ranks = [
        sm.Subscriber({name: out}, directory=tmp_path, name="pair", rank=rank, size=2)
        for rank, (name, out) in enumerate(zip(["w", "absent"], outs, strict=True))
    ]
    with publishing([{"w": W}], tmp_path) as reports:
        with pytest.raises(sm.TimeoutError, match="all ranks of this subscriber"):
            ranks[0].pull(timeout=0.1)
        for pulling in [in_thread(rank.pull) for rank in ranks]:
            with pytest.raises(sm.InvalidArgumentError, match="'absent'"):
                pulling.result()
        assert not outs[0].any()
        ranks[1].set_tensors({"w": outs[1]})
        assert [pulling.result() for pulling in [in_thread(r.pull) for r in ranks]] == [1, 1]
    assert reports[0] == sm.SyncReport(1, ["pair"], [], {})
    np.testing.assert_array_equal(outs, [W, W])


def test_ranks_that_disagree_are_told_and_may_go_on(tmp_path):
    ranks = [sm.Publisher({"w": W}, directory=tmp_path, rank=r, size=2) for r in (0, 1)]

    def on_all(*versions):
        return [in_thread(r.publish, v, wait_for=0) for r, v in zip(ranks, versions, strict=True)]

    for offering in on_all(1, 2):
        with pytest.raises(sm.InvalidArgumentError, match="rank 1 publishes version 2"):
            offering.result()
    ranks[1].set_tensors({"w": W.T})
    for offering in on_all(1, 1):
        with pytest.raises(sm.InvalidArgumentError, match="'w'"):
            offering.result()
    ranks[1].set_tensors({"w": W})
    assert [offering.result().version for offering in on_all(3, 3)] == [3, 3]


def test_a_rank_that_never_publishes_is_named(tmp_path):
    with sm.Publisher({"w": W}, directory=tmp_path, rank=0, size=3, timeout=0.2) as publisher:
        with pytest.raises(sm.TimeoutError, match=r"rank 1.*2 of the publisher did not come"):
            publisher.publish(1)
        with pytest.raises(sm.CommunicationError, match="make a new Publisher"):
            publisher.publish(2)


def test_verify_sees_a_source_that_is_written_during_the_sync(tmp_path):
    source, out = np.zeros(1 << 20, np.int32), np.zeros(1 << 20, np.int32)
    done = threading.Event()

    def scribble():
        while not done.is_set():
            np.add(source, 1, out=source)

    subscriber = sm.Subscriber({"w": out}, directory=tmp_path, verify=True)
    with publishing([{"w": source}], tmp_path, wait_for=2):
        scribbling = in_thread(scribble)
        try:
            with pytest.raises(sm.CommunicationError, match="'w' has another checksum"):
                _ = [subscriber.pull(version=1) for _ in range(1000)]
        finally:
            done.set()
        scribbling.result()
        assert subscriber.version is None
        assert subscriber.pull() == 1
    np.testing.assert_array_equal(out, source)


def test_they_meet_through_a_store():
    store = pytest.importorskip("torch.distributed").HashStore()
    out = np.zeros_like(W)
    with sm.Subscriber({"w": out}, store=store) as subscriber:
        assert subscriber.poll() is None
        pulling = in_thread(subscriber.pull)
        with sm.Publisher({"w": W}, store=store) as publisher:
            assert publisher.publish(3).delivered == [subscriber.name]
        assert pulling.result() == 3
    np.testing.assert_array_equal(out, W)


def test_codes_and_scales_travel_under_names_of_their_own(tmp_path):
    form, shape = quantized.Format("fp8"), (256, 384)
    values = quantized.draw_weights(0, shape, "bfloat16")
    mesh = sm.create_mesh({"x": 2})
    sent = form.empty(shape, sm.Layout(["x", None], mesh))
    sm.relayout(sm.distribute(values, sent.layout), out=sent)
    with pytest.raises(sm.InvalidArgumentError, match="its codes and its scales under two names"):
        sm.Publisher({"w": sent}, directory=tmp_path)
    got = form.empty(shape, sm.Layout([None, sm.Split("x", block=128)], mesh))
    with publishing([{"w": sent.codes, "w_scale": sent.scales}], tmp_path):
        sm.Subscriber({"w": got.codes, "w_scale": got.scales}, directory=tmp_path).pull()
    quantized.assert_planes(got, form.planes(values))


def test_names_are_any_text(tmp_path):
    names = ["", "层.0/wéight", "a\nb", "{}%s"]
    outs = {name: np.zeros_like(W) for name in names}
    folder = tmp_path / "not yet made" / ("deep" * 40)
    with publishing([{name: W + len(name) for name in names}], folder) as reports:
        sm.Subscriber(outs, directory=folder, name="服务器 {1}").pull()
    assert reports[0].delivered == ["服务器 {1}"]
    for name, out in outs.items():
        np.testing.assert_array_equal(out, W + len(name))


@pytest.mark.parametrize("side", [sm.Publisher, sm.Subscriber])
@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({}, {"directory": None}, "directory"),
        ({}, {"rank": 2, "size": 2}, "rank"),
        ({}, {"timeout": -1}, "timeout"),
        ({}, {"timeout": float("nan")}, "timeout"),
        ([W], {}, "a dict, by name"),
        ({1: W}, {}, "a name"),
        ({"w": [1.0, 2.0]}, {}, "'w'"),
    ],
)
def test_bad_arguments_are_named(side, tensors, options, message, tmp_path):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        side(tensors, **{"directory": tmp_path} | options)


@pytest.mark.parametrize(
    ("shape", "start"), [((6, 8), (1, 0)), ((6, 8), (-1, 0)), ((48,), (0,)), ((6, 8), (0,))]
)
def test_a_box_lies_inside_its_tensor(shape, start):
    with pytest.raises(sm.InvalidArgumentError, match="Part"):
        sm.Part(W, shape, start)


def test_the_parts_of_a_name_agree_on_its_shape(tmp_path):
    parts = {"w": [sm.Part(W + 0, (rows, 8), (0, 0)) for rows in (6, 7)]}
    with pytest.raises(sm.InvalidArgumentError, match="'w'"):
        sm.Publisher(parts, directory=tmp_path)
    with publishing([{"w": W}], tmp_path), pytest.raises(sm.InvalidArgumentError, match="'w'"):
        sm.Subscriber(parts, directory=tmp_path).pull()


def test_what_cannot_be_written_or_is_not_yet_summed_is_refused(tmp_path):
    frozen = W.copy()
    frozen.flags.writeable = False
    with pytest.raises(sm.InvalidArgumentError, match=r"'w'.*read-only"):
        sm.Subscriber({"w": frozen}, directory=tmp_path)
    partial = sm.zeros(
        W.shape, "float32", sm.Layout([None, None], sm.create_mesh({"x": 2}), partial={"x": "sum"})
    )
    with pytest.raises(sm.InvalidArgumentError, match="'w'"):
        sm.Publisher({"w": partial}, directory=tmp_path)


@pytest.mark.parametrize("damage", [b"", b"\xff" * 50, "half"])
def test_a_damaged_notice_gives_an_error_and_the_next_publisher_mends_it(damage, tmp_path):
    sm.Publisher({}, directory=tmp_path).close()
    (notice,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    text = notice.read_bytes()
    notice.write_bytes(text[: len(text) // 2] if damage == "half" else damage)
    subscriber = sm.Subscriber({"w": W * 0}, directory=tmp_path)
    with pytest.raises(sm.CommunicationError, match=str(tmp_path)):
        subscriber.pull(timeout=0.1)
    with publishing([{"w": W}], tmp_path):
        assert subscriber.pull() == 1


def test_closing_gives_back_every_thread_and_descriptor(tmp_path):
    def usage_after_a_sync():
        with publishing([{"w": W}] * 2, tmp_path):
            with sm.Subscriber({"w": W * 0}, directory=tmp_path) as subscriber:
                subscriber.pull()
            with pytest.raises(sm.InvalidArgumentError, match="closed"):
                subscriber.pull()
            assert subscriber.version == 1
        time.sleep(0.02)
        return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])

    before = usage_after_a_sync()
    assert all(np.min([usage_after_a_sync() for _ in range(20)][-5:], 0) <= before)
