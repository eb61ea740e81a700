"""The trainer's side against mock servers, and the check of vLLM's version. No vLLM is needed."""

import base64
import contextlib
import http.server
import importlib.metadata
import json
import socket
import threading

import pytest
from manual import blocks

pytest.importorskip("torch")

import torch
import torch.distributed as dist

import shardmesh as sm
import shardmesh.vllm
from shardmesh import _vllm_plugin

STEPS = ["pause", "init_weight_transfer_engine", "start_weight_update", "update_weights"]
STEPS += ["finish_weight_update", "resume"]


class Steps(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.statuses.get("server_info", 200))
        self.end_headers()
        config = {"weight_transfer_config": self.server.transfer}
        self.wfile.write(json.dumps({"vllm_config": config}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        step = self.path[1:].partition("?")[0]
        self.server.seen.append(step)
        status = self.server.statuses.get(step, 200)
        if self.headers["Authorization"] != self.server.key:
            status = 401
        if step == "update_weights" and status == 200:
            info, store = json.loads(body)["update_info"], dist.HashStore()
            store.set(shardmesh.vllm.NOTICE_KEY, base64.b64decode(info["notice"]))
            with sm.Subscriber({"w": self.server.weight}, store=store, name=info["name"]) as own:
                own.pull(version=info["version"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"out of memory" * (status == 500))

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def mock(key="Bearer key", **statuses):
    with http.server.HTTPServer(("127.0.0.1", 0), Steps) as server:
        server.seen, server.statuses, server.weight = [], statuses, torch.zeros(5)
        server.transfer = {"backend": "shardmesh"}
        server.key, server.url = key, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_servers_that_fail_are_reported_and_stay_paused_while_the_rest_go_on():
    weight = torch.arange(5.0)
    with (
        mock() as good,
        mock(update_weights=500) as failing,
        mock(server_info=404) as without_routes,
        mock() as without_backend,
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.socket() as bound,
    ):
        bound.bind(("127.0.0.1", 0))
        frozen, dead = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in (listening, bound))
        urls = [dead, frozen, failing.url, without_routes.url, without_backend.url, good.url]
        without_backend.transfer = None
        headers = {"Authorization": "Bearer key"}
        with shardmesh.vllm.Publisher({"w": weight}, urls, headers=headers) as publisher:
            report = publisher.publish(1, timeout=3)
            assert (report.delivered, report.failed) == ([good.url], urls[:-1])
            assert "refused" in report.reasons[dead]
            assert "time" in report.reasons[frozen]
            assert "out of memory" in report.reasons[failing.url]
            assert "VLLM_SERVER_DEV_MODE=1" in report.reasons[without_routes.url]
            assert "--weight-transfer-config" in report.reasons[without_backend.url]
            assert (good.seen, failing.seen, without_backend.seen) == (STEPS, STEPS[:4], [])
            assert torch.equal(good.weight, weight)

            failing.statuses = {}
            publisher.servers = [failing.url]
            assert publisher.publish(2).delivered == [failing.url]
            assert failing.seen[4:] == STEPS
            assert torch.equal(failing.weight, weight)


@pytest.mark.parametrize("page", ["README.md", "docs/weight-sync.md"])
def test_the_manuals_trainer(page):
    names = {"model": {"w": torch.ones(5)}, "step": 1}
    with mock(key=None) as server:
        exec(blocks(page, "python")[0].replace("http://127.0.0.1:8000", server.url), names)
    names["publisher"].close()
    assert names["report"].delivered == [server.url]
    assert server.weight.tolist() == [1] * 5


@pytest.mark.parametrize(
    ("servers", "options", "message"),
    [("host:8000", {}, "is no URL"), ([], {"pause": "stop"}, "'keep', 'wait' or 'abort'")],
)
def test_bad_arguments_are_named(servers, options, message):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        shardmesh.vllm.Publisher({}, servers, **options)


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.3.5", "1.35.0"])
def test_other_versions_of_vllm_are_refused(version, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    with pytest.raises(sm.UnavailableError, match=f"needs vLLM 0.35, and this is {version}"):
        _vllm_plugin.check_version()
