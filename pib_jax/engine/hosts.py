"""How the processes of a run on several hosts agree. With one process, nothing is sent."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pib_jax.errors import UserError

_MESSAGE_BYTES = 4096  # Every host must send an array of the same size.


def is_primary() -> bool:
    """Whether this is the one process that writes the run."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's small JSON value, the primary's first. It waits for all of them."""
    if jax.process_count() == 1:
        return [value]
    message = json.dumps(value).encode().ljust(_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def all_hosts_or_none() -> Iterator[None]:
    """Raises one process's UserError in all of them, so that none is left waiting."""
    if jax.process_count() == 1:
        yield
        return
    message = ""
    try:
        yield
    except (UserError, OSError) as error:
        message = str(error)
        while len(json.dumps(message)) > _MESSAGE_BYTES:
            message = message[: len(message) // 2]
    for text in filter(None, gather(message)):
        raise UserError(text)


def true_on_all_hosts(value: bool) -> bool:
    return all(gather(value))


def require_same_on_all_hosts(value: object, what: str) -> None:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    if len(set(gather(digest))) > 1:
        raise UserError(f"The hosts differ in their {what}. Give all of them the same.")
