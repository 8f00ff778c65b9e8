from itertools import product

import pytest

from sigmadice.errors import InputError
from sigmadice.jobs.job import ModelSpecification
from sigmadice.study.plan import format_bundle_name, plan_models
from sigmadice.study.settings import read_study_settings


@pytest.fixture
def parse_settings(tmp_path):
    def parse_text(text, header="patient: a\nsynthetic: b\n"):
        (tmp_path / "study.yaml").write_text(header + text)
        return read_study_settings(tmp_path / "study.yaml")

    return parse_text


def test_the_default_study_crosses_three_folds_with_two_seeds_and_may_add_two(parse_settings):
    settings = parse_settings("")
    assert (settings.design, settings.seeds, settings.possible_seeds) == ("cross_validation", [0, 1], [0, 1, 2, 3])
    assert {(model.split, model.seed) for model in plan_models(settings)} == set(product(range(3), range(4)))


def test_given_seeds_are_extended_only_by_max_seeds(parse_settings):
    assert parse_settings("seeds: [7, 2]").possible_seeds == [7, 2]
    assert parse_settings("seeds: [7, 2]\nmax_seeds: 4").possible_seeds == [7, 2, 8, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("design: cross_validation\nsplits: [0]", "set 'folds' instead"),
        ("design: full\nfolds: 4", "has 'splits' instead"),
        ("max_seeds: 1", "is 1, but 'seeds' has 2"),
        ("design: paper\nmax_seeds: 5", "needs every seed in every split"),
        ("strategies: [finetune]", "strategies"),
        ("test: [a, b]", "several by name"),
    ],
)
def test_contradictory_design_keys_are_refused(parse_settings, text, message):
    with pytest.raises(InputError, match=message):
        parse_settings(text)


def test_strategies_share_the_mixes_of_one_kind_of_data(parse_settings):
    settings = parse_settings("strategies: [Balanced, pretrain]\nlevels: [100]\nseeds: 0\nfolds: 2")
    names = {format_bundle_name(model, settings, "unet") for model in plan_models(settings) if model.split == 0}
    mixes = ("p100_q0", "p100_q100_balanced", "p100_q100_pretrain", "p0_q100")
    assert names == {f"unet_{mix}_split0_seed0" for mix in mixes}


@pytest.mark.parametrize("text", ["design: paper", "splits: [0, 1, 2]"])
def test_the_paper_design_has_the_mixes_splits_and_seeds_of_the_paper(parse_settings, text):
    models = plan_models(parse_settings(text))
    limited = {(25, 0), (50, 0), (75, 0), (100, 0)}
    addition = {(100, 25), (100, 50), (100, 75), (100, 100)}
    replacement = {(75, 25), (50, 50), (25, 75), (0, 100)}
    assert len(models) == len(set(models)) == 60
    assert {(model.p, model.q) for model in models} == limited | addition | replacement
    assert {(model.split, model.seed) for model in models} == {(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)}


def test_the_full_design_crosses_splits_with_seeds(parse_settings):
    assert len(plan_models(parse_settings("design: full"))) == 12 * 9


def test_sources_share_the_models_without_synthetic_data(parse_settings):
    settings = parse_settings("synthetic: {fatty: b, ../dense: c}", header="patient: a\n")
    names = [format_bundle_name(model, settings, "unet") for model in plan_models(settings)]
    assert len(names) == len(set(names)) == (4 + 2 * 8) * 12
    assert {"unet_p100_q0_split0_seed0", "unet_fatty_p0_q100_split2_seed0"} <= set(names)
    assert not any("/" in name for name in names)


def test_one_source_is_not_in_the_name(parse_settings):
    assert (
        format_bundle_name(ModelSpecification(50, 100, "synthetic", 0, 0), parse_settings(""), "unet")
        == "unet_p50_q100_split0_seed0"
    )


def test_a_single_value_is_a_list_and_an_empty_one_is_the_default(parse_settings):
    settings = parse_settings("seeds: 3\nscenarios: addition\nstructures: GTV-1\ntrain:\ncrop:\n")
    assert (settings.seeds, settings.scenarios, settings.structures, settings.train) == (
        [3],
        ["addition"],
        ["GTV-1"],
        {},
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encoding_and_upper_case_choices_give_the_same_settings(parse_settings, tmp_path, encoding):
    text = "patient: é\nsynthetic: b\nDesign: FULL\nscenarios: [Addition]\ncompute: CPU\n"
    (tmp_path / "saved.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert read_study_settings(tmp_path / "saved.yaml") == parse_settings(text.lower(), header="")


def test_keys_may_be_in_any_case_and_numbers_in_quotes(parse_settings):
    assert parse_settings("SEEDS: ['4']", header="Patient: a\nSynthetic: b\n") == parse_settings("seeds: [4]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Patient: c", "appears twice"),
        ("sedes: [0]", "unknown key 'sedes'; did you mean 'seeds'"),
        ("scenarios: [additon]", "did you mean 'addition'"),
        ("seeds: [0, 0]", "seeds: a value appears twice"),
        ("seeds: []", "seeds: "),
        ("levels: [0.25, 0.5]", "levels: input should be a valid integer.*not '0.25'"),
        ("levels: [200]\nscenarios: [replacement]", "only the addition scenario"),
        ("passes: 1", "passes: input should be greater than or equal to 2"),
        ("design: crossed", "'paper' or 'full'"),
        ("train: {seed: 1}", "use the study's own key 'seeds'"),
        ("train: {holdout: false}", "the study sets 'holdout'"),
        ("train: [steps]", "train: input should be a valid dictionary"),
    ],
)
def test_a_bad_setting_is_named(parse_settings, text, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_settings(text)
    assert "study.yaml" in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs at least"),
        ("patient: a", "synthetic: this key is required"),
        ("patient: a\nsynthetic: [b, c]", "several by name"),
        ("patient: a\nsynthetic: {patient: b}", "other than 'patient'"),
        ("patient: a\nsynthetic: {x: b, X: c}", "differ only in case"),
    ],
)
def test_patient_and_synthetic_paths_are_validated(parse_settings, text, message):
    with pytest.raises(InputError, match=message):
        parse_settings(text, header="")


def test_a_plan_past_the_limit_is_refused(parse_settings):
    with pytest.raises(InputError, match="past the limit"):
        plan_models(parse_settings(f"design: full\nseeds: {list(range(100))}\nsplits: {list(range(100))}"))
