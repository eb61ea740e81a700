"""Runs the vLLM that `scripts/vllm` installs, with shardmesh and the stand-in as its plug-ins."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

import shardmesh as sm

ROOT = Path(__file__).parents[2]
PREFIX = ROOT / ".cache/vllm"
OPTIONS = {
    "weight_transfer_config": {"backend": "shardmesh"},
    "load_format": "dummy",
    # The rest keep it small and quick on a CPU.
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}


def environment(folder):
    """Writes into `folder` the entry points that pip would install."""
    if not (PREFIX / "complete").exists():
        pytest.skip("vLLM is not installed; scripts/vllm does that")
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"] | {"vllm.platform_plugins": {"cpu": "vllm_on_cpu:platform"}}
    lines = [f"[{g}]\n{name} = {to}" for g, own in groups.items() for name, to in own.items()]
    info = folder / "plugins/shardmesh-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: shardmesh\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))
    paths = [info.parent, ROOT / "tests/serving", Path(sm.__file__).parents[1]]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_CACHE_ROOT": str(PREFIX / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        # Nothing leaves this machine.
        **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP"], "127.0.0.1"),
        **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def post(url, route, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=200) as response:
        return json.loads(response.read() or "null")


def generate(url, prompt, count):
    """The greedy tokens, and how many of the prompt's were in the prefix cache."""
    options = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    answer = post(url, "v1/completions", prompt=prompt, **options)
    details = answer["usage"]["prompt_tokens_details"] or {"cached_tokens": 0}
    return answer["choices"][0]["token_ids"], details["cached_tokens"]


@contextlib.contextmanager
def serving(model, folder, **options):
    """Gives the URL of a `vllm serve` that writes to `folder`/vllm.log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = OPTIONS | options | {"host": "127.0.0.1", "port": port}
    command = [PREFIX / "bin/vllm", "serve", model, "--enable-prompt-tokens-details"]
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append("--" + name.replace("_", "-") + ("" if value is True else f"={text}"))
    env, log = environment(folder) | {"VLLM_SERVER_DEV_MODE": "1"}, folder / "vllm.log"
    with log.open("w") as out:
        server = subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, "vLLM has ended"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text()[-8000:])
