"""Refuses, before any work, what would put unlike runs into one table. Imports no JAX."""

from pib_jax.config.extensions import SOURCES
from pib_jax.data.benchmarks import local
from pib_jax.data.benchmarks.tasks import VTAB_GROUPS
from pib_jax.data.readers import tfds
from pib_jax.errors import UserError
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.plan import Cell, Plan
from pib_jax.suite.results import mixed_pixels


def require_same_code(folder: SuiteFolder, plan: Plan) -> None:
    """Each extension file that is loaded must be the one that the suite's runs began with."""
    for cell in plan.cells() if SOURCES else ():
        runs = (folder.run(trial) for trial in folder.trials(plan, cell))
        if not (run := next((run for run in runs if run.started), None)):
            continue
        for name, kept in run.inputs().get("extensions", {}).items():
            if name in SOURCES and SOURCES[name].sha256 != kept["sha256"]:
                raise UserError(
                    f"{SOURCES[name].path} has changed since this suite ran {name}, and one table "
                    f"never mixes two versions. Go on with the old one, {run.path / kept['copy']}, "
                    "and put new methods in another file. To run the new one, choose another "
                    f"--workdir, or delete {folder.path}/runs/*/{run.path.parent.name}."
                )


def require_same_pixels(folder: SuiteFolder, plan: Plan, cells: list[Cell]) -> None:
    """By the runs that have finished, and by the lists of the tasks that are yet to run."""
    if len(tasks := [task for task in plan.tasks if task in VTAB_GROUPS]) < 2:
        return
    finished = (folder.first_finished(plan, cell) for cell in plan.cells(tasks))
    variants = [(t.cell.task, result["data"]["variant"]) for t, result in filter(None, finished)]
    root = tfds.data_dir(plan.settings.get("data.root", ""))
    waiting = {cell.task for cell in cells} - dict(variants).keys()
    for task in (task for task in tasks if task in waiting):
        if variant := local.variant_of(task, root):
            variants.append((task, variant))
    if problem := mixed_pixels(variants):
        raise UserError(f"{problem} Give each kind a suite of its own, with suite.tasks.")
