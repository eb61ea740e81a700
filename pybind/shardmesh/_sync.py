"""What a Publisher says of a version."""

from typing import NamedTuple


class SyncReport(NamedTuple):
    """The names of the subscribers that got a version, and of those that began and did not."""

    version: int
    delivered: list[str]
    failed: list[str]
    reasons: dict[str, str]
