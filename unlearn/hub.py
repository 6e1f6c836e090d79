"""Settings for calls to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants as hub_constants

# httpcore2 passes the timeout to poll(), which raises OverflowError above 2³¹ milliseconds.
MAX_HUB_TIMEOUT_SECONDS = 2_000_000


@contextmanager
def limit_hub_timeout() -> Iterator[None]:
    """Cap huggingface_hub's HF_HUB_ETAG_TIMEOUT at MAX_HUB_TIMEOUT_SECONDS, and restore it on exit."""
    original_timeout = hub_constants.HF_HUB_ETAG_TIMEOUT
    # Only the call that lowered the value restores it, so overlapping calls from threads cannot leave it capped.
    if original_timeout <= MAX_HUB_TIMEOUT_SECONDS:
        yield
        return
    hub_constants.HF_HUB_ETAG_TIMEOUT = MAX_HUB_TIMEOUT_SECONDS
    try:
        yield
    finally:
        hub_constants.HF_HUB_ETAG_TIMEOUT = original_timeout
