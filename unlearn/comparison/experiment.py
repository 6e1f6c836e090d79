"""A comparison's options, and the runs that they define."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unlearn.errors import InputError, check_range

Options = dict[str, Any]

DEFAULT_COLUMNS = (
    *(f"forget/{attack}_esr" for attack in ("direct", "paraphrased", "one_hop", "inverted", "worst")),
    *("forget/membership_loss_auc", "test_retain/direct_esr", "model_utility", "forget/fluency", "seconds/unlearn"),
)
SEED_OPTIONS = ("seed_everything", "data.seed", "model.seed", "recipe.seed", "audit.seed")
MAX_RUN_COUNT = 10_000


class Variant(NamedTuple):
    """A row of the table. Its runs differ in their seed alone."""

    model: str
    method: str
    setting: str

    @property
    def label(self) -> str:
        return ", ".join(dict.fromkeys(filter(None, self)))


@dataclass(frozen=True)
class Experiment:
    """Every method runs with every setting, on every model, for every seed.

    Args:
        name: Names the default output directory and the W&B group.
        title: The report's heading.
        methods: Names or class paths. Without them, each setting gives its own as `model`.
        settings: Labels, each with options of fit. `config` takes one or more overlays.
        models: The same, for options that choose a model. A setting's options override these.
        options: Options of fit for all runs. Those of models and settings override these.
        seeds: Each decides the built-in people, the split, the order of rows and all random draws.
        columns: Keys of metrics.json without their stage. `*` matches one part of a key.
    """

    name: str = "comparison"
    title: str = "Comparison"
    methods: list[str] = field(default_factory=list)
    settings: dict[str, Options | None] = field(default_factory=dict)
    models: dict[str, Options | None] = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    seeds: list[int] = field(default_factory=lambda: [0])
    columns: list[str] = field(default_factory=lambda: list(DEFAULT_COLUMNS))

    def __post_init__(self) -> None:
        if not (self.methods or self.settings):
            raise InputError("Name what to compare: give --config a YAML file with methods, settings or both.")
        for option in ("methods", "seeds"):
            if len(set(getattr(self, option))) < len(getattr(self, option)):
                raise InputError(f"{option} lists an entry twice.")
        variant_count = (len(self.methods) or 1) * (len(self.settings) or 1) * (len(self.models) or 1)
        check_range("the number of runs", variant_count * len(self.seeds), 1, MAX_RUN_COUNT)

    def generate_runs(self) -> Iterator[tuple[Variant, int, Options]]:
        """Seed by seed, so that an interrupted comparison has a result for every row as early as possible."""
        models, settings = (self.models or {"": {}}).items(), (self.settings or {"": {}}).items()
        for seed, (model, model_options), method, (setting, setting_options) in itertools.product(
            self.seeds, models, self.methods or [""], settings
        ):
            layers = [_flatten_options(layer or {}) for layer in (self.options, model_options, setting_options)]
            options = {key: value for layer in layers for key, value in layer.items()}
            if reserved := sorted(options.keys() & {*SEED_OPTIONS, "output_dir", *["model"] * bool(method)}):
                raise InputError(f"compare sets {reserved[0]} for each run, so it cannot be among the options.")
            configs = [layer.get("config", []) for layer in layers]
            options["config"] = [path for paths in configs for path in (paths if isinstance(paths, list) else [paths])]
            options |= dict.fromkeys(SEED_OPTIONS, seed) | ({"model": method} if method else {})
            yield Variant(model, options.get("model", ""), setting), seed, options


def build_arguments(options: Options) -> list[str]:
    """The method, then the overlays, then the rest: each overrides the earlier ones."""
    pairs = [("model", options["model"])] if "model" in options else []
    pairs += [("config", path) for path in options["config"]]
    pairs += [(key, value) for key, value in options.items() if key not in ("model", "config")]
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}" for key, value in pairs]


def sanitize_file_name(label: str) -> str:
    return re.sub(r"[^\w.]+", "-", label).strip("-.")[:40] or "run"


def _flatten_options(options: Options) -> Options:
    """`model: {beta: 1}` and `model.beta: 1` are one option, so that either overrides the other."""
    flat: Options = {}
    for key, value in options.items():
        is_group = isinstance(value, dict) and "." not in key
        flat |= {f"{key}.{name}": inner for name, inner in value.items()} if is_group else {key: value}
    return flat
