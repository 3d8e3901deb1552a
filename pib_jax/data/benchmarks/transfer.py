"""Downloads that resume and time out. TFDS's own downloader does neither.

The transfer is `huggingface_hub`'s, which works with any HTTP server. It gives up on a silent
connection, asks for the rest of the file, and stops after five tries in a row that gain nothing.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from pib_jax.errors import UserError

_AS_STORED = {"Accept-Encoding": "identity"}  # Or a range would count compressed bytes.


def fetch(urls: Sequence[str], path: Path, size: int, sha256: str) -> None:
    """From the first address that works. Until `path` is whole, its bytes are kept beside it."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import http_get
    from tensorflow_datasets.core.utils import temporary_assignment

    partial, failures = path.with_name(f"{path.name}.partial"), []
    for url in urls:
        with partial.open("a+b") as file:
            try:
                if file.tell() < size:
                    with temporary_assignment(constants, "HF_HUB_OFFLINE", False):  # For models.
                        http_get(url, file, resume_size=file.tell(), headers=_AS_STORED)
            except Exception as error:  # The client's errors share no base across its versions.
                cause = (str(error).strip() or repr(error)).splitlines()[0][:150].rstrip(".")
                kept = f" The next try starts at {file.tell() / size:.0%}." if file.tell() else ""
                failures.append(f"{cause}, while fetching {url}.{kept}")
                continue
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest == sha256:
            partial.replace(path)
            return
        partial.unlink()
        failures.append(f"{url} gave a file with the wrong checksum, so it was deleted.")
    raise UserError(" ".join(failures))
