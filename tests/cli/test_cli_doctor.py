import pytest


def test_each_part_is_found_or_has_advice(cli):
    report, text = cli.json("doctor"), cli.out("doctor")
    assert cli.out("--version").split() == ["shardmesh", report["version"]]
    for library in (report["nccl"], report["mpi"]):
        for key in ("version", "path") if library["usable"] else ("problem",):
            assert library[key] in text


def test_links_are_named_with_their_reasons(cli):
    off = {"SHARDMESH_DIRECT": "0"}
    usual, without = (cli.json("doctor", env=env)["links"][0] for env in ({}, off))
    assert usual["between"] == "CPUs of one host"
    assert usual["link"] in ("in_place", "shared_memory")
    assert without["reason"] == "direct links are turned off"
    assert "store, because direct links are turned off" in cli.out("doctor", env=off)


def test_hidden_gpus_are_explained(cli):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    report = cli.json("doctor", env=hidden)
    assert (report["gpus"], report["cuda"]["usable"]) == ([], False)
    assert "none usable: " + report["cuda"]["problem"] in cli.out("doctor", env=hidden)


@pytest.mark.gpu
def test_gpus_are_listed(cli):
    report = cli.json("doctor")
    assert (report["cuda"]["usable"], report["nccl"]["usable"]) == (True, True)
    assert report["gpus"][0]["memory_bytes"] > 2**30
    assert report["gpus"][0]["name"] in cli.out("doctor")
