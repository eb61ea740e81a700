"""Threads that communicate at once."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from every_link import GPU_LINKS, LINKS, Group, run_on, start
from ranks import meet, run_ranks

import shardmesh as sm


def in_threads(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        return [future.result() for future in [pool.submit(work) for work in works]]


def threads_in_channels(link, folder):
    group = Group(start(link, timeout=60), side=96)

    def work(name, mark):
        delays = random.Random(f"{name}{sm.client_id()}")
        with sm.channel(name):
            for step in range(40):
                time.sleep(delays.choice([0, 0, 0.002]))
                group.move(mark + step)
            group.save_and_load(f"{folder}/{mark}", mark)
        return step

    return in_threads(lambda: work("", 0), lambda: work("eval", 1000), lambda: work("é", 2000))


@pytest.mark.parametrize("link", LINKS)
def test_threads_in_channels_each_get_their_own_tensors(tmp_path, link):
    size = 4 if " and " in link else 2
    assert run_on(link, threads_in_channels, size, str(tmp_path)) == [[39] * 3] * size


def opposite_orders(link):
    """Each rank starts with another channel's call, which cannot end before the other has begun."""
    group = Group(start(link, timeout=60))

    def work(name, mark, first):
        if not first:
            time.sleep(0.5)
        with sm.channel(name):
            # On a GPU, several calls are queued before any result is read.
            results = [sm.relayout(group.source(mark + i), group.columns) for i in range(5)]
            for i, result in enumerate(results):
                group.check(result, mark + i)

    odd = sm.client_id() % 2 == 1
    for other in ("", "b"):
        in_threads(lambda: work("a", 10, odd), lambda name=other: work(name, 20, not odd))
    return True


@pytest.mark.parametrize("link", LINKS)
def test_channels_may_come_in_another_order_on_each_rank(link):
    assert all(run_on(link, opposite_orders, 4 if " and " in link else 2))


def overlap(link):
    group = Group(start(link, timeout=60))
    group.move()
    meet(2)

    def work(mark, delay):
        time.sleep(delay)
        with pytest.raises(sm.CommunicationError) as caught:
            sm.barrier() if link in GPU_LINKS else group.move(mark)
        return str(caught.value)

    # Rank 0's first call is still waiting when its second comes.
    errors = in_threads(lambda: work(1, sm.client_id()), lambda: work(2, 0.3 + sm.client_id()))
    with sm.channel("afresh"):
        group.move(3)
    return errors


@pytest.mark.parametrize("link", [link for link in LINKS if " and " not in str(link)])
def test_calls_that_overlap_without_a_channel_raise_on_every_rank(link):
    for errors in run_on(link, overlap, 2):
        assert all("overlap" in error and "channel of its own" in error for error in errors)


def ordered_by_the_program():
    group = Group(start("shared_memory"))
    for mark in range(20):
        if (mark + sm.client_id()) % 2:
            group.move(mark)
        else:
            in_threads(lambda mark=mark: group.move(mark))
    out = sm.relayout(group.source(), group.columns)
    transfer = sm.Transfer(group.source(7), out)
    in_threads(*[lambda: [transfer.run() for _ in range(50)]] * 3)  # Its runs take turns.
    group.check(out, 7)
    return True


def test_threads_that_the_program_orders_need_no_channel():
    assert all(run_ranks(ordered_by_the_program, 2))


def other_order_of_groups(link):
    device_type = start(link, timeout=120)
    groups = [Group(device_type, [0, 1]), Group(device_type)]
    first = groups[0 if sm.client_id() == 0 else 1]
    with pytest.raises(sm.DisagreementError) as caught:
        first.move()
    return str(caught.value)


@pytest.mark.parametrize("link", [link for link in LINKS if " and " not in str(link)])
def test_groups_that_come_in_different_orders_in_one_channel_are_a_disagreement(link):
    for error in run_on(link, other_order_of_groups, 3, timeout=90):
        assert "the order of their calls: rank 0 called relayout" in error
        assert "x=2" in error
        assert "x=3" in error


def other_channel():
    group = Group(start("shared_memory", timeout=2, liveness=60))
    with sm.channel("ab"[sm.client_id()]), pytest.raises(sm.TimeoutError) as caught:
        group.move()
    group.move()
    return str(caught.value)


def test_a_call_in_another_channel_than_the_peers_times_out_and_names_its_own():
    errors = run_ranks(other_channel, 2)
    assert "rank 1 is alive, but" in errors[0]
    assert ["in channel 'a'" in errors[0], "in channel 'b'" in errors[1]] == [True, True]


def test_a_channel_is_a_threads_own_and_scopes_nest():
    names = []
    current = sm._core.current_channel
    with sm.channel("outer"):
        with sm.channel("inner"):
            thread = threading.Thread(target=lambda: names.append(current()))
            thread.start()
            thread.join()
            names.append(current())
        names.append(current())
    assert [*names, current()] == ["", "inner", "outer", ""]
    with pytest.raises(sm.ArgumentTypeError, match="takes a name, not int"), sm.channel(3):
        pass
