"""Fetches a kernel package's files through huggingface_hub. The C++ library verifies them."""

import os
import re
from pathlib import Path

import numpy as np

from shardmesh import _core
from shardmesh._errors import Error, InvalidArgumentError, UnavailableError

HUB = "https://huggingface.co"
_BUILD = "build/shardmesh"
_COMMIT = re.compile("[0-9a-f]{40}")
_NAME = r"\w(?:[\w.-]*\w)?"
_MOST_BYTES = 256 << 20

trusted_publishers: set[str] = set(
    os.environ.get("SHARDMESH_TRUSTED_PUBLISHERS", "").replace(",", " ").split()
)
"""The Hub's users and organisations whose packages load without `trust_remote_code`."""


def token_for(url: str, token: str | bool | None) -> str | bool | None:
    """What huggingface_hub may send: it would send any token to whatever HF_ENDPOINT names."""
    return token if url.startswith(f"{HUB}/") else False


class Repository:
    """A repository whose publisher is trusted. Making one sends no request."""

    def __init__(self, repo_id: str, token: str | bool | None, trusted: bool) -> None:
        if not re.fullmatch(f"{_NAME}/{_NAME}", repo_id, re.ASCII):
            raise InvalidArgumentError(
                f"get_kernel: {repo_id!r} is not a repository such as 'publisher/name'; start a "
                "folder with './', and load a built-in package with get_builtin_kernel"
            )
        publisher = repo_id.partition("/")[0]
        if publisher == "webgpu-kernels":
            _core._refuse_webgpu(repo_id)
        if not trusted and publisher not in trusted_publishers:
            local = f"; for the folder, give './{repo_id}'" if os.path.isdir(repo_id) else ""
            raise InvalidArgumentError(
                f"get_kernel: {publisher!r} is not a trusted publisher, and its code would run on "
                f"your GPUs; add it to kernels.trusted_publishers, or pass trust_remote_code{local}"
            )
        self._id, self._token = repo_id, token

    def resolve(self, revision: str, collective: bool) -> str:
        """The commit of a revision. In a job, client 0's, since a branch may move meanwhile."""
        if not isinstance(revision, str) or {"", ".", ".."} & set(re.split(r"[/\\]", revision)):
            raise InvalidArgumentError(f"get_kernel: {revision!r} is not a branch, tag or commit")
        if not collective or _core.num_clients() == 1 or _COMMIT.fullmatch(revision):
            return self._find_commit(revision)
        commit = ""
        try:
            if _core.client_id() == 0:
                commit = self._find_commit(revision)
        finally:
            commit = _from_first_client(commit)
        if not commit:
            raise UnavailableError(
                f"get_kernel: client 0 could not resolve {self._id}; see its error"
            )
        return commit

    def read(self, path: str, commit: str) -> bytes | None:
        """One of the package's files, unless it is missing."""
        file = self._download(f"{_BUILD}/{path}", commit)
        if file is not None and file.stat().st_size > _MOST_BYTES:
            raise InvalidArgumentError(f"get_kernel: {path} of {self._id} is larger than 256 MiB")
        return None if file is None else file.read_bytes()

    def _find_commit(self, revision: str) -> str:
        # Asking by the branch's name is also what lets the cache resolve it offline later.
        file = self._download(f"{_BUILD}/metadata.json", revision)
        if file is None:
            if self._download("build/webgpu/metadata.json", revision):
                _core._refuse_webgpu(self._id)
            raise InvalidArgumentError(
                f"get_kernel: {self._id} has no {_BUILD}/metadata.json at {revision}, so it is not "
                "a shardmesh package; builds for other loaders cannot run here"
            )
        commit = file.parents[2].name
        if not _COMMIT.fullmatch(commit) or (_COMMIT.fullmatch(revision) and commit != revision):
            raise UnavailableError(f"get_kernel: the hub gave commit {commit!r} for {revision}")
        return commit

    def _download(self, path: str, revision: str) -> Path | None:
        try:
            from huggingface_hub import errors, hf_hub_download, hf_hub_url
        except ImportError as error:
            raise UnavailableError(
                f"get_kernel needs huggingface_hub 1.10 or later ({error}); install it"
            ) from error

        where = {"repo_id": self._id, "filename": path, "repo_type": "kernel", "revision": revision}
        failure: Error
        try:
            token = token_for(hf_hub_url(**where), self._token)
            return Path(hf_hub_download(**where, token=token))
        except errors.LocalEntryNotFoundError:
            failure = UnavailableError(
                f"get_kernel: {path} of {self._id} at {revision} is not in the cache, and the hub "
                "cannot be reached; check the network, and HF_HUB_OFFLINE"
            )
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            failure = InvalidArgumentError(
                f"get_kernel: {self._id} has no revision {revision!r}; see its branches on the hub"
            )
        except errors.RepositoryNotFoundError:
            way_out = "pass a token" if token == self._token else "no token goes to this endpoint"
            failure = InvalidArgumentError(
                f"get_kernel: the kernel repository {self._id} does not exist, or is private; "
                f"check its name, or {way_out}"
            )
        except Exception as error:
            reason = re.sub(r"hf_\w{8,}", "<token>", str(error))
            if isinstance(self._token, str) and self._token.strip():
                reason = reason.replace(self._token.strip(), "<token>")
            failure = UnavailableError(f"get_kernel: cannot fetch {path} of {self._id}: {reason}")
        # Outside the handlers, so that no request with its headers hangs on the error.
        raise failure


def _from_first_client(commit: str) -> str:
    mesh = _core.create_mesh({"client": _core.num_clients()})
    own = np.frombuffer(commit.encode().ljust(40), np.uint8)[None]
    commits = _core.pack([own], _core.Layout(["client", None], mesh), (_core.num_clients(), 40))
    return bytes(commits.numpy()[0]).decode().strip()
