"""Makes TFDS's downloads resume and time out. Its own downloader does neither.

The transfer is `huggingface_hub`'s, which works with any HTTP server. It gives up on a silent
connection, asks for the rest of the file, and stops after five tries in a row that gain nothing.
"""

import contextlib
import functools
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from pib_jax.errors import UserError

_TIMEOUT_SECONDS = 60  # For the files that are left to TFDS.
_AS_STORED = {"Accept-Encoding": "identity"}  # Or a range would count compressed bytes.


def fetch(url: str, path: Path, size: int, sha256: str) -> None:
    """`path` appears only when it is whole. Until then the bytes are kept beside it."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import http_get

    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as file:
        if file.tell() < size:
            try:
                with mock.patch.object(constants, "HF_HUB_OFFLINE", False):  # This is not the Hub.
                    http_get(url, file, resume_size=file.tell(), headers=_AS_STORED)
            except Exception as error:  # The client's errors share no base across its versions.
                cause = (str(error).strip() or repr(error)).splitlines()[0][:150].rstrip(".")
                kept = f" The next try starts at {file.tell() / size:.0%}." if file.tell() else ""
                raise UserError(f"{cause}, while fetching {url}.{kept}") from None
    with partial.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != sha256:
        partial.unlink()
        raise UserError(f"{url} gave a file with the wrong checksum, so it was deleted.")
    partial.replace(path)


@contextlib.contextmanager
def resuming(folder: Path) -> Iterator[None]:
    """For one build, whose downloads go to `folder`. The caller holds the data set's lock."""
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.download.download_manager import DownloadManager

    download, open_url = DownloadManager._download, downloader._open_url
    DownloadManager._download = functools.partialmethod(_download, download)
    downloader._open_url = functools.partial(open_url, timeout=_TIMEOUT_SECONDS)
    earlier = set(folder.glob("*.tmp.*"))
    try:
        yield
    finally:
        DownloadManager._download, downloader._open_url = download, open_url
        for abandoned in set(folder.glob("*.tmp.*")) - earlier:  # TFDS never returns to these.
            shutil.rmtree(abandoned, ignore_errors=True)


def _download(manager: Any, original: Any, resource: Any) -> Any:
    """Called for a file that is neither in TFDS's cache nor in the manual folder."""
    from promise import Promise
    from tensorflow_datasets.core.download.resource import write_info_file

    url, known = resource.url, manager._url_infos.get(resource.url)
    # Only a checksum shows that the pieces belong together. Drive answers with a form to fill in.
    resumable = url.startswith("http") and not url.startswith("https://drive.google.com/")
    if not (resumable and known and known.filename):
        return original(manager, resource)
    path = manager._get_dl_path(resource, known.checksum)
    fetch(url, Path(path), int(known.size), known.checksum)
    manager._register_or_validate_checksums(url=url, url_info=known, path=path)
    write_info_file(url, path, manager._dataset_name, known.filename, known)
    return Promise.resolve(path)
