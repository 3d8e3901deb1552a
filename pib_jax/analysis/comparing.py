"""`pib compare`, for any kind of target."""

import logging
from pathlib import Path

from pib_jax.analysis import compare_page
from pib_jax.analysis.compare import of_classes
from pib_jax.analysis.compare_errors import ErrorComparison
from pib_jax.analysis.compare_page import Record
from pib_jax.analysis.pairing import Pair

logger = logging.getLogger(__name__)


def compare(pair: Pair, output: Path | None) -> tuple[Record, str]:
    """The record and its text. With `output`, it also writes a page and a table."""
    if pair.runs[1].predictor.target.has_classes:
        record = (classes := of_classes(pair)).record()
        text, page = (
            compare_page.as_text(record),
            output and compare_page.write(classes, record, output),
        )
    else:
        record = (errors := ErrorComparison.of(pair)).record()
        text, page = errors.as_text(record), output and errors.write(record, output)
    if page:
        logger.info("Wrote %s.", page)
    return record, text
