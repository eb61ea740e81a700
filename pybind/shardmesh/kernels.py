"""Kernel packages: GPU code with a contract, which runs on every shard of its inputs."""

import os
from typing import Any

from shardmesh import _core, _kernel_hub
from shardmesh._core import Kernel, ResidentTensor, dispose_shared_kernel_runtime, runtime_stats
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError
from shardmesh._kernel_hub import trusted_publishers

__all__ = [
    "Kernel",
    "ResidentTensor",
    "builtin_kernels",
    "dispose_shared_kernel_runtime",
    "get_builtin_kernel",
    "get_kernel",
    "runtime_stats",
    "trusted_publishers",
    "write_digest",
]


def get_kernel(
    repo_id: str | os.PathLike[str],
    *,
    version: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    verify_hashes: bool = True,
    expected_op_id: str | None = None,
    trust_remote_code: bool = False,
    collective: bool = True,
) -> Kernel:
    """Loads and verifies a package. It touches no GPU.

    From the Hub, all files come from one commit, and only those that the digest lists are fetched.
    That needs huggingface_hub 1.10 or later, whose cache and HF_HUB_OFFLINE apply.

    Args:
        repo_id: "publisher/name" on the Hugging Face Hub, or a folder: a `Path`, or text that
            starts with "/", "." or "~".
        version: Follows the branch "vN".
        revision: A branch, a tag or a commit. With `version` too, it must be that version.
        token: Opens private repositories. It and the stored token go only to
            https://huggingface.co, whatever HF_ENDPOINT says.
        verify_hashes: Hashes every file, and compiles the bytes that were hashed. A folder may then
            hold no file that the digest omits.
        expected_op_id: Refuses another op.
        trust_remote_code: Admits a publisher that is not in `trusted_publishers`. That set starts
            from SHARDMESH_TRUSTED_PUBLISHERS, a list with commas.
        collective: In a job, all processes call together, and client 0 resolves a branch or tag for
            all.
    """
    _check_version("get_kernel", version)
    for name, flag in {
        "verify_hashes": verify_hashes,
        "trust_remote_code": trust_remote_code,
    }.items():
        if not isinstance(flag, bool):
            raise ArgumentTypeError(f"get_kernel: {name} must be True or False, not {flag!r}")
    if not isinstance(expected_op_id, str | None):
        raise ArgumentTypeError(f"get_kernel: expected_op_id must be text, not {expected_op_id!r}")
    if isinstance(repo_id, str) and not repo_id.startswith(("/", ".", "~")):
        repository = _kernel_hub.Repository(repo_id, token, trust_remote_code)
        if version is None and revision is None:
            raise InvalidArgumentError(f"get_kernel: give the version or a revision of {repo_id}")
        commit = repository.resolve(f"v{version}" if revision is None else revision, collective)
        options = _core._PackageOptions(
            verify_hashes, expected_op_id, None if revision is None else version
        )
        return Kernel._read(repo_id, lambda path: repository.read(path, commit), options)
    if revision is not None:
        raise InvalidArgumentError(f"get_kernel: the folder {repo_id} has no revisions; give none")
    options = _core._PackageOptions(verify_hashes, expected_op_id, version)
    return Kernel._open(_folder(repo_id), options)


def builtin_kernels() -> list[str]:
    """The names of the packages that are part of the library."""
    return Kernel._builtin_names()


def get_builtin_kernel(name: str) -> Kernel:
    """One of `builtin_kernels()`."""
    return Kernel._builtin(name, _core._PackageOptions(True, None, None))


def write_digest(folder: str | os.PathLike[str], *, version: int | None = None) -> None:
    """Checks a package, and writes its metadata.json with the hash of every other file.

    What else that file holds is kept. The default version is the one that it has, or 1.
    """
    _check_version("write_digest", version)
    _core._write_digest(_folder(folder), version)


def _check_version(operation: str, version: Any) -> None:
    if version is not None and (type(version) is not int or not 0 <= version < 2**31):
        raise InvalidArgumentError(f"{operation}: version is {version!r}; give a number such as 1")


def _folder(path: Any) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"a kernel package is named by text or a Path, not {path!r}")
    return os.fsencode(os.path.expanduser(path))
