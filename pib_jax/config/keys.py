"""Every setting, once: its default, its meaning and the values it takes."""

from typing import Any

from pib_jax.config.values import Arms, Grid, Key, SizeKey, TableKey
from pib_jax.errors import unknown_choice

# Each is far beyond what any backbone has or any machine can run.
_MOST_BLOCKS, _MOST_PROMPTS, _MOST_CHANNELS = 1_000, 10_000, 100_000


def _rate(default: float, help: str) -> Key:
    return Key(default, help, least=0, below=1)


def _share(default: float, help: str) -> Key:
    return Key(default, help, least=0, most=1)


def _by_depth(default: tuple[float, ...], help: str) -> Key:
    return Key(default, f"{help}: a constant, `first,last`, or one per prompted layer", least=0)


KEYS: dict[str, Key] = {
    "seed": Key(0, "Decides the starting weights, batches and augmentation", least=0, below=2**31),
    "method": Key("pib_routed", "What trains, and on which losses, such as `vpt` or `lora`"),
    "recipe": Key("paper", "A named set of the other keys: `paper`, `release`, `tuned` or `vpt`"),
    "auto": Key(
        (),
        "The keys that are chosen from the data, backbone and hardware, unless you set them",
        (
            *("data.val_fraction", "data.test_fraction", "data.image_size", "model.backbone"),
            *("train.batch_size", "train.epochs", "model.head_init", "train.rate_scale.head"),
            *("train.select", "data.augment", "data.balanced", "data.shift", "model.blocks"),
            *("model.mean_token", "train.steps", "train.feature_bank", "train.probe_only"),
            *("train.solve_head", "train.probe_size", "data.cross_validate"),
            *("data.tile_size", "train.patch_probe"),
        ),
        item=str,
        free=True,
    ),
    "data.source": Key("", "A benchmark task such as `vtab/eurosat`, `tfds:NAME`, or a path"),
    "data.root": Key("", "Where benchmark data lies; by default, TFDS's own folder"),
    "data.path_column": Key("", "The table's column that names the images"),
    "data.label_column": Key(
        "",
        "The table's column of labels, or several columns of 0 and 1; `folders` reads class "
        "folders instead",
    ),
    "data.target": Key(
        "auto",
        "What is predicted; `auto` goes by the labels",
        ("auto", "classification", "multilabel", "regression", "ordinal"),
    ),
    "data.grades": Key(
        (),
        "The classes of an `ordinal` target from the lowest up, if their names are not numbers",
        item=str,
    ),
    "data.split_column": Key("", "The table's column of splits; `none` ignores any"),
    "data.group": Key(
        "",
        "Which images must stay in one split: a column, a pattern on the path, a CSV file, or "
        "`none`. By default the groups are inferred",
    ),
    "data.near_copies": Key(True, "Looks for near-copies and bursts, and keeps each in one split"),
    "data.exclude": Key(
        (),
        "Files and folders to leave out, as in `old,*_thumb.jpg`; `!*` keeps what looks like masks "
        "or unlabelled folders",
        item=str,
    ),
    "data.pixel_range": Key(
        (),
        "Black and white in images of more than 8 bits, as in `0,1023`; if empty, the training "
        "images tell",
        item=float,
    ),
    "data.image_size": SizeKey(
        224, "The model's input in pixels: a square's side, or `HEIGHTxWIDTH`", least=1, most=4096
    ),
    "data.tile_size": Key(
        0,
        "Cuts the input into equal tiles of at most this side, each a whole number of patches; 0 "
        "is off",
        least=0,
        most=4096,
    ),
    "data.augment": Key(
        "rrc",
        "`flip` mirrors, and `d4` also turns by quarters. `crop` and `rrc` (random resized crops) "
        "need a square, and evaluate on a centre crop of 224/256. `auto` tests whether `flip` or "
        "`d4` keeps the labels",
        ("none", "flip", "d4", "crop", "rrc", "auto"),
    ),
    "data.crop_scale": Key(
        0.08, "The least share of the area that `rrc` keeps", least=0.001, most=1
    ),
    "data.shift": Key(
        0.0, "Shifts each training image by up to this share of its side", least=0, most=0.5
    ),
    "data.balanced": Key(
        True,
        "Makes every class equally likely in a batch, with at least two images of each class that "
        "is drawn",
    ),
    "data.train_split": Key(
        "train",
        "`trainval` trains on the validation images too, and keeps the last epoch",
        ("train", "trainval"),
    ),
    "data.split_seed": Key(
        0, "The seed of a split that pib_jax makes itself", least=0, below=2**31
    ),
    "data.val_fraction": _rate(
        0.15, "The share of validation images in a split that pib_jax makes"
    ),
    "data.test_fraction": _rate(0.15, "The share of test images in a split that pib_jax makes"),
    "data.cross_validate": Key(
        0,
        "Trains on the validation images too, and scores by this many folds; 0 is off",
        least=0,
        most=100,
    ),
    "data.folds": Key(
        0,
        "Pools train and val into this many folds, and validates on the one that `seed` picks; 0 "
        "is off",
        least=0,
        most=100_000,
    ),
    "data.shots": Key(
        0,
        "Training images per class, drawn by `seed`, so that a larger draw holds a smaller one; 0 "
        "is all",
        least=0,
        most=1_000_000,
    ),
    "data.other_tests": Key(
        (),
        "More test sets. Their classes are matched by name, and the model chooses only among those "
        "that a set has. In a suite, `{task}` in a path stands for the task's name",
        item=str,
    ),
    "data.skip_unreadable": Key(False, "Leaves unreadable files out instead of stopping"),
    "data.workers": Key(
        0,
        "Threads that decode images; 0 is one per core, up to 16 for each card",
        least=0,
        most=4096,
        free=True,
    ),
    "data.cache_mb": Key(
        -1,
        "Memory for a split's decoded images; -1 is 2048, and on an accelerator more while half "
        "of the host's memory is free",
        least=-1,
        free=True,
    ),
    "data.resident": Key(
        "auto",
        "Augments on the device, and keeps small splits there; `auto` does so on accelerators",
        ("auto", "on", "off"),
        free=True,
    ),
    "model.backbone": Key("vit_b16_in21k", "A short name, a Hub id, or a local folder or file"),
    "model.heads": Key(
        0, "Attention heads of a ViT file that does not state them", least=0, most=1024
    ),
    "model.blocks": Key(
        0, "Uses only this many of a ViT's first blocks; 0 is all", least=0, most=_MOST_BLOCKS
    ),
    "model.pixel_mean": Key(
        (),
        "Overrides the checkpoint's pixel mean; one value or three",
        item=float,
        least=-1000,
        most=1000,
    ),
    "model.pixel_std": Key(
        (),
        "Overrides the checkpoint's pixel standard deviation; one value or three",
        item=float,
        least=1e-6,
        most=1000,
    ),
    "model.prompts": Key(
        "deep",
        "`deep` gives each block its own prompts; `shallow` ones enter before the first block and "
        "flow through all",
        ("deep", "shallow", "none"),
    ),
    "model.prompt_length": Key(10, "Tokens per prompted layer", least=0, most=_MOST_PROMPTS),
    "model.prompt_lengths": Key(
        (),
        "One length for each prompted layer, in place of `model.prompt_length`",
        item=int,
        least=0,
        most=_MOST_PROMPTS,
    ),
    "model.prompt_layers": Key(
        (), "The prompted blocks, from 1; empty is all", item=int, least=1, most=_MOST_BLOCKS
    ),
    "model.prompt_depth": Key(
        0, "Prompts only this many of the first blocks; 0 is all", least=0, most=_MOST_BLOCKS
    ),
    "model.prompt_init": Key(
        "normal",
        "`xavier` is VPT's uniform range. `patches` samples the tokens that enter each block, "
        "over 32 training images. `blends` averages the most alike tokens of ten images, so that "
        "no prompt gives an image away",
        ("normal", "xavier", "patches", "blends"),
    ),
    "model.prompt_spread": Key(
        0.0,
        "Shrinks deep `patches` or `blends` prompts to at most this standard deviation, so that "
        "one learning rate suits backbones with tokens of different sizes; 0 is off",
        least=0,
    ),
    "model.prompt_dropout": _rate(0.0, "Dropout on the prompts"),
    "model.drop_path": _rate(
        0.0, "Drop-path in the last frozen block; it rises from 0 in the first"
    ),
    "model.head_init": Key(
        "zero", "`probe` starts the head from a linear probe", ("zero", "probe")
    ),
    "model.head_type": Key("", "A head of your own, in place of the linear one"),
    "model.patch_head": Key(
        False, "The head scores each patch, and pools those scores by log-sum-exp"
    ),
    "model.mean_token": Key(False, "The head also reads the mean patch token (ViT only)"),
    "model.peft": Key(
        (),
        "PEFT methods that train as well, such as `lora`, `dora`, `adapter` or `ssf`",
        item=str,
    ),
    "model.prompt_transform": Key(
        "", "Computes the prompts from trained weights: `vfpt`, or your own"
    ),
    "model.train_backbone": Key(False, "Trains every pretrained weight too"),
    "peft.lora.rank": Key(8, "Rank of LoRA's update", least=1, most=_MOST_CHANNELS),
    "peft.lora.scale": Key(1.0, "Multiplies the update (alpha / rank)"),
    "peft.lora.sites": Key(
        ("qkv",), "The layers that get a LoRA update", ("qkv", "proj", "fc1", "fc2")
    ),
    "peft.adapter.width": Key(
        32, "Width of the adapter's bottleneck", least=1, most=_MOST_CHANNELS
    ),
    "peft.adapter.scale": Key(0.1, "Multiplies the adapter's output"),
    "peft.adapter_plus.bottleneck": Key(
        8, "Width of Adapter+'s bottleneck", least=1, most=_MOST_CHANNELS
    ),
    "peft.adapter_plus.drop_rate": _rate(
        0.1, "The chance that an image skips an adapter in training"
    ),
    "peft.vfpt.share": _share(
        0.5, "The share of the prompts that pass through the Fourier transform"
    ),
    "peft.pace.lora_rank": Key(4, "Rank of PACE's updates", least=1, most=_MOST_CHANNELS),
    "peft.pace.sigma": Key(
        1.2, "The standard deviation of PACE's noise in the first block", least=0
    ),
    "peft.dora.dora_rank": Key(8, "Rank of DoRA's update", least=1, most=_MOST_CHANNELS),
    "peft.dora.dora_scale": Key(1.0, "Multiplies the update (alpha / rank)"),
    "peft.dora.dora_sites": Key(("qkv",), "The layers that get it", ("qkv", "proj", "fc1", "fc2")),
    "peft.convpass.channels": Key(8, "Width of Convpass's bypass", least=1, most=_MOST_CHANNELS),
    "peft.convpass.bypass_scale": Key(1.0, "Multiplies the bypass's output"),
    "peft.convpass.bypass_dropout": _rate(0.1, "Dropout within the bypass"),
    "peft.fact.fact_rank": Key(16, "Rank of FacT's factors", least=1, most=_MOST_CHANNELS),
    "peft.fact.fact_scale": Key(1.0, "Multiplies FacT's updates"),
    "peft.fact.fact_dropout": _rate(0.1, "Dropout between FacT's cores and its last factor"),
    "loss.terms": Key(
        ("compression", "sufficiency", "path"),
        "The terms beside the task loss. `path` reads both compression and sufficiency, even if "
        "they are left out here",
    ),
    "loss.routing": Key(True, "Trains a gate per layer between compression and sufficiency"),
    "loss.strength": Key(1.0, "Multiplies every term's weight", least=0),
    "loss.weights.compression": _by_depth((0.01, 0.1), "λ, the weight of compression"),
    "loss.weights.sufficiency": _by_depth((0.1, 0.01), "γ, the weight of sufficiency"),
    "loss.weights.pace": Key(
        1.0, "The weight of the term `pace`, which compares two noisy passes", least=0
    ),
    "loss.path_weight": Key(0.1, "β, the weight of the path penalty", least=0),
    "loss.alpha": _by_depth((1.0,), "α, sufficiency's weight in the path"),
    "loss.delta": _by_depth((0.05,), "δ, the path's margin"),
    "loss.normalization": Key(
        "mean",
        "`mean` divides each term by its mean over the layers. `fixed` takes the untuned "
        "backbone's means over four batches, so a penalty fades as it falls",
        ("mean", "fixed", "none"),
    ),
    "loss.gate_rule": Key(
        "published",
        "What trains the gates. Under `relative`, a gate settles at c / (c + s). Under "
        "`held_out`, it follows the task loss of half of each batch after a look-ahead step, "
        "which doubles a step's time",
        ("published", "relative", "held_out"),
    ),
    "loss.gate_init": Key(0.0, "The gates' starting logit"),
    "loss.ramp_fraction": _share(0.1, "The share of the run over which the terms rise from 0"),
    "loss.label_smoothing": _rate(0.0, "Label smoothing"),
    "train.init_from": Key(
        "", "A finished run to start from. Its model and split are kept, and classes match by name"
    ),
    "train.refit_of": Key("", "The run that `pib refit` repeats on all of its images"),
    "train.rules": Key(
        (), "Training rules of your own, such as a mixup, an optimiser or an average", item=str
    ),
    "train.epochs": Key(100, "Passes over the training images", least=1, most=1_000_000),
    "train.steps": Key(
        0,
        "Ends the schedule after this many steps, if the epochs have more; 0 is off",
        least=0,
        below=2**31,
    ),
    "train.shorten_to": _share(
        1.0, "Runs the whole schedule in this share of the epochs, and at least one"
    ),
    "train.minutes": Key(
        10.0,
        "The time that a `tuned` run is planned to take, apart from downloads and scoring the "
        "test split",
        least=0.01,
        most=1e9,
    ),
    "train.use_clock": Key(
        False,
        "Plans by this machine's measured speed and by the method. Off, as in a suite, the plan "
        "assumes a fixed speed for a core or a card",
    ),
    "train.batch_size": Key(64, "Images per step, over all devices", least=1, most=65_536),
    "train.optimizer": Key(
        "adamw",
        "`muon` is for the matrices of `model.peft`, with AdamW for the rest. `sgd` adds its "
        "weight decay to the gradient",
        ("adamw", "sgd", "muon"),
    ),
    "train.learning_rate": Key(1e-3, "The peak of the warm-up and cosine schedule", least=0),
    **{
        f"train.rate_scale.{part}": Key(
            1.0, f"Multiplies the learning rate of the `{part}` partition; 0 freezes it", least=0
        )
        for part in ("prompts", "peft", "head", "gates")
    },
    "train.rate_scale.pretrained": Key(
        0.03, "Multiplies the learning rate of the backbone, where it trains", least=0
    ),
    "train.layer_decay": _share(0.75, "Multiplies that rate again for each block below the head"),
    "train.centre_head": Key(
        False,
        "Updates the head as if the features had zero mean, which keeps a short run from "
        "stalling; needs a batch of 4",
    ),
    "train.solve_head": Key(
        False, "Ends the last epoch by fitting the head anew, as a probe on the tuned features"
    ),
    "train.weight_decay": Key(1e-4, "The weight decay of all trained weights", least=0),
    "train.momentum": _rate(0.9, "The momentum of `sgd` and `muon`"),
    "train.warmup_fraction": _share(0.1, "The share of the run that warms up"),
    "train.clip_norm": Key(0.0, "Clips the gradient to this norm; 0 is off", least=0),
    "train.select": Key(
        "best",
        "The epoch to keep: the `best` on the validation images, or the `last`",
        ("best", "last"),
    ),
    "train.select_by": Key(
        "headline",
        "What selects the model: the main score on the validation images that do not leak "
        "(`headline`), or `accuracy` on all of them",
        ("headline", "accuracy"),
    ),
    "train.validate": Key(
        "epoch",
        "`end` validates only the last epoch, unless `train.select` is `best`",
        ("epoch", "end"),
        free=True,
    ),
    "train.save_seconds": Key(
        60.0,
        "The time between checkpoints; 0 saves after every epoch",
        least=0,
        most=86_400,
        free=True,
    ),
    "train.test": Key(True, "Scores the test split once, at the end"),
    "train.probe": Key(False, "First fits a linear probe, to compare the result with"),
    "train.probe_images": Key(
        0, "The most training images that this probe learns from; 0 is all", least=0, below=2**31
    ),
    "train.probe_size": SizeKey(
        0,
        "Gives this probe images of this size, and all of the blocks; 0 is the tuned model's input",
        least=0,
        most=4096,
    ),
    "train.patch_probe": SizeKey(
        0,
        "Also fits a patch head, on images of this size and half of a ViT's blocks; 0 is off",
        least=0,
        most=4096,
    ),
    "train.keep_probe": Key(
        False, "Keeps the linear probe as the model if it beats tuning on the validation images"
    ),
    "train.probe_only": Key(False, "Fits only a linear probe, and tunes nothing"),
    "train.report": Key(False, "Writes the score as `report.html`", free=True),
    "train.feature_bank": Key(
        5000,
        "The most training images whose features are kept, to mark foreign images; 0 in a suite",
        least=0,
        most=100_000,
        free=True,
    ),
    "train.wandb": Key("", "A Weights & Biases project to log to", free=True),
    "train.layer_metrics": Key(
        True, "Logs each layer's compression and sufficiency even where no loss uses them"
    ),
    "train.precision": Key(
        "auto",
        "The precision of the matrix multiplications. `auto` is bfloat16 where the hardware has "
        "it, and `float32` never uses TF32",
        ("auto", "bfloat16", "float32"),
    ),
    "train.devices": Key(
        0, "How many of this machine's devices; 0 is all", least=0, most=4096, free=True
    ),
    "train.attention": Key(
        "auto", "`auto` uses cuDNN where it can; `xla` never does", ("auto", "xla"), free=True
    ),
    "train.layout": Key(
        "auto",
        "Which device's form of the bfloat16 step runs; `gpu` on a CPU is slow, and rehearses a "
        "GPU's run",
        ("auto", "cpu", "gpu"),
        free=True,
    ),
    "train.remat": Key(
        False, "Recomputes activations even where they seem to fit in memory", free=True
    ),
    "train.deterministic": Key(
        False, "Asks a GPU for repeatable, slower kernels, and turns cuDNN off", free=True
    ),
}

COMMON = (
    *("train.minutes", "model.backbone", "data.image_size", "data.augment", "data.target"),
    *("data.label_column", "data.group", "train.init_from", "method", "train.learning_rate"),
    *("train.epochs", "seed"),
)
"""The keys that most users need."""


def run_key(name: str) -> Key:
    if name not in KEYS:
        raise unknown_choice("config key", name, KEYS)
    return KEYS[name]


GRID_KEYS = ("suite.learning_rates", "suite.search")


def _arm_key(name: str) -> Key:
    """An arm may have a grid and a table of its own."""
    return SUITE_KEYS[name] if name in (*GRID_KEYS, "suite.by_task") else run_key(name)


SUITE_KEYS: dict[str, Key] = {
    "suite.tasks": Key(
        (), "The tasks, each as `data.source` takes it; by default `data.source` itself", item=str
    ),
    "suite.methods": Key(
        ("vpt", "pib_routed"), "Methods, `vpt_published`, or names from `suite.arms`"
    ),
    "suite.seeds": Key((0, 1, 2), "The seeds of the final runs", least=0, below=2**31),
    "suite.protocol": Key(
        "auto",
        "How the final runs train; `auto` is `vtab` on VTAB-1k, and `paper` elsewhere",
        ("auto", "paper", "vtab"),
    ),
    "suite.learning_rates": Key(
        (0.001, 0.003, 0.01),
        "The learning rates to search; empty keeps `train.learning_rate`",
        least=0,
    ),
    "suite.search": Grid("", "More keys to search, as `KEY=1,2; OTHER=3,4`", key_of=run_key),
    "suite.search_seeds": Key((100,), "The seeds of the search runs", least=0, below=2**31),
    "suite.early_stopping": Key(
        False,
        "First runs the grid with a fifth of the epochs, and then its best quarter in full. Short "
        "runs favour high rates, so this can drop the winner",
    ),
    "suite.reuse": Key(
        (),
        "Other suites, or folders of them, whose finished runs are copied where the settings, "
        "data and code are the same",
        item=str,
    ),
    "suite.arms": Arms("", "Named sets of settings, to compare like methods", key_of=_arm_key),
    "suite.by_task": Key(
        "",
        "A table with a column `task`, and a column for each key that it sets. A row overrules "
        "other settings, and what it sets is not searched",
    ),
    "suite.sweep": Grid("", "One key whose values are all reported, as `KEY=1,2`", key_of=run_key),
    "suite.baseline": Key("", "The method to subtract; by default `vpt`, or the first"),
    "suite.names": TableKey(
        "", "How `paper.tex` and a suite's plots name methods and tasks, as `vpt=VPT; mine=Ours`"
    ),
    "suite.label": Key("results", "The LaTeX label of the tables in `paper.tex`, after `tab:`"),
    "suite.executor": Key(
        "here",
        "Where runs happen: in this machine's processes, the same through submitit (`local`), or "
        "as Slurm jobs",
        ("here", "local", "slurm"),
    ),
    "suite.jobs": Key(0, "Runs at once; 0 is one per GPU, or 16 on Slurm", least=0, most=100_000),
    "suite.slurm": TableKey(
        "",
        "submitit's options, as `partition=gpu; time=240`. By default a job has 240 minutes and "
        "one GPU, with 8 cores and 32 GB. A value of 0 leaves that request out",
    ),
}
"""Only `pib suite` reads these, and no run stores them."""


def check_setting(name: str, value: Any) -> Any:
    if name not in KEYS and name not in SUITE_KEYS:
        raise unknown_choice("config key", name, KEYS | SUITE_KEYS)
    return (KEYS.get(name) or SUITE_KEYS[name]).check(name, value)
