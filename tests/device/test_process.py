"""The library within a Python process: threads, forks, and the interpreter's exit."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from arrays import assert_same_bits
from ranks import run_ranks

import shardmesh as sm

WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


def layouts(device_type):
    mesh = sm.create_mesh({"x": 4}, device_type)
    return sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)


def alone(function, device_type):
    """Runs it in a new interpreter, which must then exit cleanly."""
    gpu = device_type == "GPU"
    return run_ranks(function, 1, device_type, launcher="directory", gpu=gpu, timeout=120)[0]


def in_child(function):
    """The exit code of a forked child that calls it; a hang gives -SIGALRM."""
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def keep_calling(function):
    def loop():
        while True:
            function()

    function()
    threading.Thread(target=loop, daemon=True).start()


def lets_other_threads_run(call, tries):
    """With switching turned off, another thread runs only if the call itself drops the GIL."""
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.wait(1e-4):
            ticks.append(None)

    call()
    thread = threading.Thread(target=tick)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        ticks.clear()
        for _ in range(tries):
            call()
            if ticks:
                return True
        return False
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("way", ["distribute", "relayout", "out", "numpy", "run", "all_gather"])
def test_the_gil_is_released_during_work(device_type, way):
    rows, columns = layouts(device_type)
    whole = np.ones((256, 256), np.float32)
    source, out = sm.distribute(whole, rows), sm.distribute(whole, columns)
    call = {
        "distribute": lambda: sm.distribute(whole, rows),
        "relayout": lambda: sm.relayout(source, columns),
        "out": lambda: sm.relayout(source, out=out),
        "numpy": source.numpy,
        "run": sm.Transfer(source, out).run,
        "all_gather": lambda: sm.all_gather(source, "x"),
    }[way]
    assert lets_other_threads_run(call, tries=100_000)
    assert not lets_other_threads_run(sm.stats, tries=1000)


def outlive_everything(device_type):
    sm.set_logical_gpus(4)
    sm.initialize()
    rows, columns = layouts(device_type)
    tensor = sm.relayout(sm.distribute(WHOLE, columns), rows)
    transfer = sm.Transfer(tensor, sm.empty(WHOLE.shape, "float32", columns))
    component = sm.unpack(sm.relayout(tensor, rows))[1]
    capsule = sm.unpack(sm.relayout(tensor, rows))[2].__dlpack__(max_version=(1, 0))
    del tensor
    sm.shutdown()
    sm.set_logical_gpus(0)
    sm.empty_cache()
    one = sm.Layout([None, None], sm.create_mesh({"x": 1}, device_type))
    others = [sm.full((256, 1), -1, "float32", one) for _ in range(8)]
    transfer.run()
    assert_same_bits(component.numpy(), WHOLE[2:4])
    assert_same_bits(sm.pack([capsule], one).numpy(), WHOLE[4:6])
    # These are dropped only as the interpreter is taken apart.
    borrowed = sm.pack(np.split(WHOLE.copy(), 4), layouts("CPU")[0])
    sys.kept = [others, transfer, component.__dlpack__(), sm.unpack(borrowed)[0].__dlpack__()]


def test_tensors_and_capsules_outlive_their_job_mesh_and_interpreter(device_type):
    alone(outlive_everything, device_type)


def exit_with_work_in_flight(device_type):
    sm.set_logical_gpus(4)
    rows, columns = layouts(device_type)
    source = sm.ones((2048, 2048), "float32", rows)
    transfer = sm.Transfer(source, sm.empty(source.shape, "float32", columns))
    keep_calling(lambda: sm.relayout(source, columns))
    keep_calling(transfer.run)
    keep_calling(sm.synchronize)
    for _ in range(20):
        transfer.run()

    class SlowToGo:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # The threads now ask for the GIL of an interpreter that is exiting.

    sys.kept = SlowToGo()
    atexit.register(lambda: sm.relayout(source, columns))


def test_the_interpreter_exits_with_work_in_flight(device_type):
    alone(exit_with_work_in_flight, device_type)


def fork_among_busy_threads(device_type):
    rows, columns = layouts(device_type)
    large = np.arange(2**19, dtype=np.float32).reshape(512, -1)  # Enough for the thread pool.
    source, out = sm.distribute(large, rows), sm.empty(large.shape, "float32", columns)
    transfer = sm.Transfer(source, out)
    batch = [sm.distribute(WHOLE, rows) for _ in range(200)]
    keep_calling(transfer.run)
    keep_calling(lambda: sm.relayout(batch, columns))

    def work():
        assert_same_bits(sm.relayout(batch, columns)[-1].numpy(), WHOLE)
        sm.unpack(out)[0].numpy()[:] = 0
        transfer.run()
        assert np.array_equal(out.numpy(), large)

    for _ in range(40):
        time.sleep(0.001)
        assert in_child(work) == 0


def test_a_child_forked_among_busy_threads_can_work():
    alone(fork_among_busy_threads, "CPU")


def fork_after_using_a_gpu(device_type):
    sm.set_logical_gpus(4)
    rows, columns = layouts(device_type)
    tensors = [sm.distribute(WHOLE, rows) for _ in range(2)]
    sm.relayout(tensors[0], columns)

    def work():
        for call in (lambda: sm.relayout(tensors[0], columns), tensors[0].numpy):
            with pytest.raises(sm.DeviceError, match=r"forked process .* spawn"):
                call()
        tensors.clear()
        assert_same_bits(sm.distribute(WHOLE, layouts("CPU")[0]).numpy(), WHOLE)
        sm.synchronize()
        sm.empty_cache()

    assert in_child(work) == 0
    assert_same_bits(sm.relayout(tensors[1], columns).numpy(), WHOLE)


@pytest.mark.gpu
def test_a_forked_child_is_refused_the_gpu_and_keeps_the_cpu():
    alone(fork_after_using_a_gpu, "GPU")


def fail_between_two_streams(device_type):
    import torch

    os.environ["SHARDMESH_NCCL_LIBRARY"] = os.devnull
    sm.set_logical_gpus(4)
    rows, columns = layouts(device_type)
    source, out = sm.distribute(WHOLE, rows), sm.distribute(WHOLE * 0, columns)
    write, read = sm.Transfer(source, out), sm.empty(WHOLE.shape, "float32", columns)
    sm.set_nccl_self_send(True)
    failing = sm.Transfer(source, out)
    slow, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(600_000_000)
    write.run(stream=slow)
    with pytest.raises(sm.UnavailableError, match="NCCL could not be loaded"):
        failing.run(stream=other)
    sm.set_nccl_self_send(False)
    assert_same_bits(sm.relayout(out, out=read).numpy(), WHOLE)


@pytest.mark.gpu
def test_a_call_that_fails_before_it_starts_keeps_streams_in_order():
    pytest.importorskip("torch")
    alone(fail_between_two_streams, "GPU")


def fork_in_a_job():
    sm.initialize(timeout=60)
    rows, columns = layouts("CPU")
    source = sm.distribute(WHOLE, rows)
    sm.relayout(source, columns)

    def work():
        for call in (lambda: sm.relayout(source, columns), source.numpy):
            with pytest.raises(sm.InvalidArgumentError, match=r"forked from rank .* in the parent"):
                call()
        mine = sm.unpack(sm.distribute(WHOLE, rows))[0]
        assert_same_bits(mine.numpy(), np.split(WHOLE, 2)[sm.client_id()][:2])
        sm.synchronize()

    assert in_child(work) == 0
    assert_same_bits(sm.relayout(source, columns).numpy(), WHOLE)


@pytest.mark.parametrize("launcher", ["mpirun", "directory"])
def test_a_forked_child_cannot_pose_as_its_parents_rank(launcher):
    run_ranks(fork_in_a_job, 2, launcher=launcher)


def idle_until_the_job_fails():
    while True:
        sm.synchronize()
        time.sleep(0.01)


def call_from_a_signal_handler(way):
    sm.initialize(timeout=60)
    rows, columns = layouts("CPU")
    source = sm.distribute(WHOLE, rows)
    if sm.client_id() == 1:
        with pytest.raises(sm.CommunicationError, match="rank 0 failed"):
            idle_until_the_job_fails()
        return
    call = sm.shutdown if way == "shutdown" else source.numpy
    signal.signal(signal.SIGALRM, lambda *_: call())
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(sm.InvalidArgumentError, match=r"signal handler .* set a flag"):
        sm.relayout(source, columns)


@pytest.mark.parametrize("way", ["shutdown", "numpy"])
def test_a_signal_handler_that_would_wait_for_its_own_thread_is_refused(way):
    run_ranks(call_from_a_signal_handler, 2, way, launcher="directory", timeout=50)
