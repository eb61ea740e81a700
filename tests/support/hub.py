"""Real models, for the tests that use them where they can be had."""

import contextlib

import pytest


@contextlib.contextmanager
def skip_when_offline(model):
    """Any other failure of a download, such as a wrong name, fails the test."""
    errors = pytest.importorskip("huggingface_hub.errors")
    try:
        yield
    except errors.LocalEntryNotFoundError:
        pytest.skip(f"{model} is not in the cache, and the Hugging Face Hub is out of reach")
