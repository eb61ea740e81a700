"""The oldest release of each framework that the adapters work with."""

import re
from types import ModuleType

from shardmesh._errors import UnavailableError

OLDEST = {"torch": (2, 9), "jax": (0, 8), "triton": (3, 6)}


def version_of(framework: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", framework.__version__)[:2]))


def check_version(framework: ModuleType) -> None:
    name = framework.__name__
    if version_of(framework) < OLDEST[name]:
        raise UnavailableError(
            f"shardmesh.{name} needs {name} {'.'.join(map(str, OLDEST[name]))} or later, and this "
            f"is {framework.__version__}; upgrade it, as with pip install 'shardmesh[{name}]'"
        )
