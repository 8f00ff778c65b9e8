"""The models that a study may train, and their names."""

from itertools import product

from sigmadice.errors import InputError
from sigmadice.io.files import sanitize_filename
from sigmadice.jobs.job import ModelSpecification
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, list_scenario_mixes
from sigmadice.stats.scores import Mix
from sigmadice.study.settings import StudySettings

MAX_MODEL_COUNT = 20_000


def plan_models(settings: StudySettings) -> list[ModelSpecification]:
    """List each distinct model of a study, with those of the seeds that `max_seeds` may add.

    Args:
        settings: the study file.

    Returns:
        The models, grouped by mix, starting with the baseline.

    Raises:
        InputError: if there are more than `MAX_MODEL_COUNT`.
    """
    mixes = dict.fromkeys(
        _create_mix(p, q, source, strategy)
        for scenario in settings.scenarios
        for source in settings.synthetic
        for strategy in settings.strategies
        for p, q in list_scenario_mixes(scenario, settings.levels)
    )
    split_seed_pairs = [
        (split, seed)
        for split, seed in product(settings.splits, settings.possible_seeds)
        if settings.design != "paper" or split == settings.splits[0] or seed == settings.seeds[0]
    ]
    model_count = len(mixes) * len(split_seed_pairs)
    if model_count > MAX_MODEL_COUNT:
        raise InputError(f"the study has {model_count:,} models, past the limit of {MAX_MODEL_COUNT:,}")
    return [
        ModelSpecification(int(mix.p), int(mix.q), mix.source, split, seed, mix.strategy)
        for mix in mixes
        for split, seed in split_seed_pairs
    ]


def _create_mix(p: float, q: float, source: str, strategy: str) -> Mix:
    """Drop what does not affect the training, so that scenarios, sources and strategies share their equal mixes."""
    if not q:
        return Mix(p, q)
    return Mix(p, q, source, strategy if p else DEFAULT_STRATEGY)


def format_bundle_name(model: ModelSpecification, settings: StudySettings, template_name: str) -> str:
    """Name a model's directory in `bundles/`.

    Args:
        model: the mix, split and seed. The default strategy is not in the name.
        settings: the study file. The source is in the name only if it lists several.
        template_name: the name of the untrained bundle.

    Returns:
        A name such as `unet_p100_q50_split0_seed1` or `unet_fatty_p100_q50_balanced_split0_seed1`.
    """
    source_suffix = f"_{sanitize_filename(model.source)}" if model.source and len(settings.synthetic) > 1 else ""
    strategy_suffix = "" if model.strategy in ("", DEFAULT_STRATEGY) else f"_{model.strategy}"
    prefix = sanitize_filename(template_name) + source_suffix
    return f"{prefix}_p{model.p}_q{model.q}{strategy_suffix}_split{model.split}_seed{model.seed}"
