"""The sequential rule of a running study: which models of further seeds it trains next."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sigmadice.report.study.results import read_study_results
from sigmadice.stats.endpoints import compare_endpoint
from sigmadice.stats.scores import Mix
from sigmadice.stats.sequential import select_mixes_for_another_seed
from sigmadice.stats.trends import create_comparison_family
from sigmadice.study.collection import write_results
from sigmadice.study.preparation import PreparedStudy


def add_seeds(study: PreparedStudy) -> PreparedStudy:
    """Take each look at the results whose models are all finished. A resumed study so repeats its earlier decisions.

    Args:
        study: the study.

    Returns:
        The study with the jobs that these looks add. If all of its jobs are finished, the study is complete.
    """
    while len(study.jobs) < len(study.possible_jobs) and all(job.is_finished for job in study.jobs):
        extended_study = _extend_study(study, _select_mixes(study))
        if len(extended_study.jobs) == len(study.jobs):
            break
        study = extended_study
    return study


def _select_mixes(study: PreparedStudy) -> set[Mix]:
    """Return the mixes that need another seed on any external test set or, without one, on the study's own patients."""
    settings = study.settings
    with TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
        results_path = Path(temporary_directory, "results.csv")
        write_results(study, study.jobs, results_path)
        results_by_test_set = read_study_results(results_path, subgroup_columns=[])
    selected = set()
    for name in settings.test or [""]:
        results = results_by_test_set[name]
        scores = results.compute_test_scores()
        family = create_comparison_family(results.mixes, range(len(settings.seeds), settings.max_seeds + 1))
        dice = compare_endpoint("dice_mean", scores.values["dice"], scores.layout, family)
        indices = select_mixes_for_another_seed(results.mixes, dice, settings.margin, settings.max_seeds)
        selected |= {results.mixes[index] for index in indices}
    return selected


def _extend_study(study: PreparedStudy, mixes: set[Mix]) -> PreparedStudy:
    """Give each of `mixes` its next seed in every split, and the baseline every seed that any mix has."""
    first_split = study.settings.splits[0]
    seed_counts = Counter(job.model.mix for job in study.jobs if job.model.split == first_split)
    seed_counts.update(mixes)
    seed_counts[study.jobs[0].model.mix] = max(seed_counts.values())
    seeds = study.settings.possible_seeds
    jobs = [job for job in study.possible_jobs if job.model.seed in seeds[: seed_counts[job.model.mix]]]
    return replace(study, jobs=jobs)
