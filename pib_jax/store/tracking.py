"""Who else hears of a run's epochs: the user's callbacks, and Weights & Biases."""

import contextlib
import importlib.util
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pib_jax.errors import UserError
from pib_jax.store.logs import scalars
from pib_jax.store.run_folder import RunFolder

Callback = Callable[[dict[str, Any]], object]
"""Gets each epoch's row of `metrics.jsonl`, with the run's folder under `workdir`."""

CALLBACKS: dict[str, Callback] = {}
"""Those that extensions have added, by name. They hear of every run."""


def check_wandb(project: str) -> None:
    if project and not importlib.util.find_spec("wandb"):
        raise UserError("train.wandb needs Weights & Biases: pip install 'pib_jax[wandb]'.")


@contextlib.contextmanager
def wandb_callback(settings: Mapping[str, Any], folder: RunFolder) -> Iterator[Callback]:
    """A resumed run goes on under the same id. The scores follow when the block has ended."""
    import wandb

    # W&B refuses the id of a run that was deleted there, so a folder made anew gets another.
    if not (kept := folder.path / "wandb" / "id.txt").exists():
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(secrets.token_hex(8), "ascii")
    try:
        run = wandb.init(
            project=settings["train.wandb"],
            name=folder.path.name,
            id=kept.read_text("ascii"),
            resume="allow",
            group=f"{settings['data.source']} {settings['method']}"[-128:],
            config=dict(settings),
            dir=folder.path,
            reinit="create_new",
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases: {error} Without a login, set WANDB_MODE=offline. "
            f"If the run was deleted there, delete {kept}."
        ) from None
    with run:
        yield lambda row: run.log(scalars(row), step=row["epoch"])
        result = folder.result()
        run.summary.update({k: v for k, v in result.items() if isinstance(v, int | float)})
