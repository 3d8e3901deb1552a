"""A run's real training step, for tests that drive or lower it themselves."""

import jax
import numpy as np

from pib_jax.config.build import with_defaults
from pib_jax.engine.devices import Devices, first_copy
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline import assemble
from pib_jax.pipeline.data import open_data
from pib_jax.pipeline.model import build_engine
from pib_jax.pipeline.request import run_config
from pib_jax.targets import kind_of
from pib_jax.train import stacks
from pib_jax.train.initial import initial_trainable
from pib_jax.train.step import initial_state, make_train_step, send_constants, send_state


class Rig:
    """A job's real step, driven by hand."""

    def __init__(self, settings, dataset=None, random_head=False, random_peft=False):
        self.config = config = with_defaults(run_config(settings))
        self.devices = devices = Devices.choose(config.train.devices)
        backbone = load_backbone(config.model.backbone)
        dataset = dataset or open_data(config)
        engine = build_engine(config, backbone, len(dataset.names), devices)
        self.job = job = assemble.build_job(config, engine, dataset, kind_of(dataset).of(dataset))
        self.start = initial_trainable(engine, job.loading, job.start, job.feed.source)
        if random_head:
            shape = self.start["head"]["kernel"].shape
            self.start["head"]["kernel"] = np.float32(
                np.random.default_rng(0).normal(0, 0.3, shape)
            )
        if random_peft:
            rng = np.random.default_rng(1)
            self.start["peft"] = jax.tree.map(
                lambda x: np.float32(rng.normal(0, 0.2, x.shape)), self.start["peft"]
            )
        state = initial_state(job.spec, job.hyper, self.start)
        self.state = send_state(job.spec, job.hyper, state, devices)
        self.step, self.constants = (
            make_train_step(job.spec, devices),
            send_constants(engine, job.hyper),
        )

    def batches(self, count):
        return list(self.job.feed.batches(self.start, 0, count))

    def run(self, batches):
        reports = []
        for batch in batches:
            self.state, report = self.step(self.state, self.constants, batch)
            reports.append(report)
        return reports

    def losses(self, batches, name="task_loss"):
        return [float(first_copy(report).totals[name]) for report in self.run(batches)]

    def trainable(self):
        return stacks.plain(first_copy(self.state).trainable)

    def lowered(self, platform):
        arguments = self.state, self.constants, self.batches(1)[0]
        traced = self.step.trace(*arguments)
        return traced.lower(lowering_platforms=(platform,)).as_text()
