"""A run directory describes one run, and keeps every file that sigmadice did not write."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from ignite.engine import Events
from monai import handlers, transforms
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from PIL import Image
from torch import nn

from sigmadice.cli import main
from sigmadice.errors import InputError
from sigmadice.handlers import UncertaintyHandler, case_sampler
from sigmadice.runs import writer
from sigmadice.runs.directory import RunDirectory
from sigmadice.runs.locking import acquire_run_lock


def create_cases(case_count=4):
    generator = torch.Generator().manual_seed(0)
    label = torch.zeros(1, 12, 12)
    label[:, 2:8, 3:9] = 1
    return [
        {"image": label.roll(1, 1) + 0.2 * torch.randn(label.shape, generator=generator), "label": label}
        for _ in range(case_count)
    ]


def create_evaluator(output_directory, cases=None, bias=-2, earlier_handlers=(), **settings):
    network = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(1, 1, 1))
    network[1].weight.data[:] = 4
    network[1].bias.data[:] = bias
    steps = transforms.Compose(
        [transforms.Activationsd("pred", sigmoid=True), transforms.AsDiscreted("pred", threshold=0.5)]
    )
    handler = UncertaintyHandler(output_directory, steps, **{"passes": 3, "report": False} | settings)
    loader = DataLoader(cases or create_cases())
    return SupervisedEvaluator("cpu", loader, network, postprocessing=steps, val_handlers=[*earlier_handlers, handler])


def run_interrupted(evaluator, finished_count):
    def interrupt():
        raise KeyboardInterrupt

    evaluator.add_event_handler(Events.ITERATION_STARTED(once=finished_count + 1), interrupt)
    with pytest.raises(KeyboardInterrupt):
        evaluator.run()


def read_files(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path.as_posix(): (directory / path).read_bytes() for path in paths if path.parts[0] != ".sigmadice"}


@pytest.fixture
def sample_calls(monkeypatch):
    calls = []
    sample_draws = case_sampler.sample_draws

    def sample_and_count(*arguments):
        calls.append(1)
        return sample_draws(*arguments)

    monkeypatch.setattr(case_sampler, "sample_draws", sample_and_count)
    return calls


def test_resumed_run_samples_only_unfinished_cases_and_equals_uninterrupted_run(tmp_path, sample_calls):
    run_interrupted(create_evaluator(tmp_path / "resumed"), 3)
    assert (tmp_path / "resumed/run.json").is_file() and not (tmp_path / "resumed/results.csv").exists()
    with pytest.raises(SystemExit, match="not finished"):
        main(["report", str(tmp_path / "resumed")])
    create_evaluator(tmp_path / "resumed").run()
    assert len(sample_calls) == 4
    create_evaluator(tmp_path / "expected").run()
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "expected")


@pytest.mark.parametrize("settings", [{"seed": 1}, {"bias": -2.1}, {"deliver": "mean"}, {"tolerance": 1}])
def test_changed_setting_is_not_resumed(settings, tmp_path, sample_calls):
    run_interrupted(create_evaluator(tmp_path, maps=False, previews=False), 2)
    create_evaluator(tmp_path, maps=False, previews=False, **settings).run()
    assert len(sample_calls) == 2 + 4


def test_changed_input_or_missing_map_is_sampled_again(tmp_path, sample_calls):
    cases = create_cases(5)
    run_interrupted(create_evaluator(tmp_path / "resumed", cases), 4)
    cases[0]["image"] += 0.01
    cases[1]["label"] = cases[1]["label"].roll(1, 2)
    (tmp_path / "resumed/maps/2/entropy.nii.gz").unlink()
    create_evaluator(tmp_path / "resumed", cases).run()
    assert len(sample_calls) == 4 + 4
    create_evaluator(tmp_path / "expected", cases).run()
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "expected")


def test_rerun_removes_earlier_outputs_and_keeps_foreign_files(tmp_path):
    create_evaluator(tmp_path / "rerun").run()
    foreign_files = {"maps/3/mask_corrected.nii.gz": b"a", "previews/logo.jpg": b"b", "metrics.csv": b"c"}
    for name, content in foreign_files.items():
        (tmp_path / "rerun" / name).write_bytes(content)
    for name in ("rerun", "expected"):
        create_evaluator(tmp_path / name, create_cases(2), previews=False).run()
    assert read_files(tmp_path / "rerun") == read_files(tmp_path / "expected") | foreign_files
    assert not (tmp_path / "rerun/maps/2").exists()


@pytest.mark.parametrize("name", ["maps/1/mask.nii.gz", "results.csv"])
def test_edited_output_refuses_rerun_of_copied_directory(name, tmp_path):
    create_evaluator(tmp_path / "original", create_cases(2)).run()
    directory = shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copyfile)
    create_evaluator(directory, create_cases(2)).run()
    (directory / name).write_bytes(b"edited")
    expected = read_files(directory)
    with pytest.raises(InputError, match=f"{name}: already exists"):
        create_evaluator(directory).run()
    assert read_files(directory) == expected


@pytest.mark.parametrize("name", ["run.json", "failures.csv", "report.html", "maps/1/mask.nii.gz", "previews/0.jpg"])
def test_foreign_file_with_output_name_refuses_run(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(b"{}")
    with pytest.raises(InputError, match=f"{name}: already exists"):
        create_evaluator(tmp_path, report=True).run()
    assert read_files(tmp_path) == {name: b"{}"}


def test_refused_settings_leave_earlier_run_and_no_new_directory(tmp_path):
    create_evaluator(tmp_path / "earlier", create_cases(1)).run()
    expected = read_files(tmp_path / "earlier")
    for name in ("earlier", "new"):
        with pytest.raises(InputError, match="expected class"):
            create_evaluator(tmp_path / name, expected=["spleen"]).run()
    assert read_files(tmp_path / "earlier") == expected
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("stage", ["loading", "scoring"])
@pytest.mark.parametrize("is_complete", [True, False])
def test_rerun_in_which_every_case_fails_keeps_earlier_run(stage, is_complete, tmp_path):
    if is_complete:
        create_evaluator(tmp_path, create_cases(2)).run()
    else:
        run_interrupted(create_evaluator(tmp_path), 2)
    expected = read_files(tmp_path)
    (case,) = create_cases(1)
    if stage == "loading":
        cases = Dataset([case], transforms.LoadImaged("image"))
    else:
        cases = [case | {"label": case["label"] * 3 + case["label"].roll(1, 1) * 4}]
    with pytest.raises(InputError, match=r"1 case\(s\) failed and none succeeded"):
        create_evaluator(tmp_path, cases, seed=1).run()
    assert read_files(tmp_path) == expected


def test_run_without_manifests_is_archived(tmp_path):
    create_evaluator(tmp_path, create_cases(2)).run()
    shutil.rmtree(tmp_path / ".sigmadice")
    (tmp_path / "maps/1/mask.nii.gz").write_bytes(b"edited")
    expected = read_files(tmp_path)
    create_evaluator(tmp_path, create_cases(1)).run()
    assert read_files(tmp_path / "earlier_run") == expected
    assert [path.name for path in (tmp_path / "maps").iterdir()] == ["0"]


def test_second_run_is_refused_while_first_holds_lock(tmp_path):
    def start_second_run():
        with pytest.raises(InputError, match="another run is writing"):
            create_evaluator(tmp_path, bias=-1).run()

    evaluator = create_evaluator(tmp_path)
    evaluator.add_event_handler(Events.ITERATION_STARTED(once=2), start_second_run)
    evaluator.run()
    assert len(list(tmp_path.glob("maps/*/mask.nii.gz"))) == len(pd.read_csv(tmp_path / "results.csv")) == 4


def test_only_different_parts_of_one_run_share_lock(tmp_path):
    (tmp_path / ".sigmadice").mkdir()
    first_lock, is_shared = acquire_run_lock(tmp_path, "a", 0)
    assert not is_shared
    for run_id, part_index in (("a", 0), ("b", 1)):
        with pytest.raises(InputError, match="another run"):
            acquire_run_lock(tmp_path, run_id, part_index)
    assert acquire_run_lock(tmp_path, "a", 1)[1]
    first_lock.release()


def test_any_exception_fails_only_its_case(tmp_path, monkeypatch):
    create_evaluator(tmp_path).run()
    render_preview = writer.render_case_preview

    def render_or_raise(prediction):
        if prediction.scan.name == "1":
            raise KeyError("key")
        return render_preview(prediction)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "render_case_preview", render_or_raise)
        with pytest.raises(InputError, match=r"1 case\(s\) failed(?s:.*)KeyError"):
            create_evaluator(tmp_path, earlier_handlers=[handlers.StatsHandler(iteration_log=False)]).run()
    assert sorted(pd.read_csv(tmp_path / "results.csv")["case"]) == [0, 2, 3]
    assert sorted(path.name for path in (tmp_path / "maps").iterdir()) == ["0", "2", "3"]
    create_evaluator(tmp_path).run()
    assert not (tmp_path / "failures.csv").exists()


def test_evaluator_runs_repeatedly_and_leaves_loggers_unchanged(tmp_path):
    evaluator = create_evaluator(tmp_path, create_cases(2))
    loggers = [evaluator.logger, logging.getLogger("monai.transforms.transform")]
    expected = [(logger.level, list(logger.filters)) for logger in loggers]
    for epoch in (1, 2):
        evaluator.run(epoch)
        assert len(pd.read_csv(tmp_path / "results.csv")) == 2
    assert [(logger.level, logger.filters) for logger in loggers] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deliver", "Mean"),
        ("passes", 1),
        ("seed", -1),
        ("sampler", "dropuot"),
        ("activation", "relu"),
        ("tolerance", -1),
        ("pases", 3),
        ("channel_names", "liver"),
        ("labels", {"liver": "1"}),
        ("postprocessing", [transforms.Identityd("pred")]),
    ],
)
def test_invalid_argument_raises_input_error(name, value):
    with pytest.raises(InputError, match=name):
        UncertaintyHandler(**{name: value})


def test_report_command_keeps_foreign_and_edited_files(tmp_path):
    create_evaluator(tmp_path, create_cases(2)).run()
    (tmp_path / "summary.json").write_text(json.dumps({"mean": 0.9}))
    with pytest.raises(SystemExit, match=r"summary\.json: already exists"):
        main(["report", str(tmp_path)])
    (tmp_path / "summary.json").unlink()
    main(["report", str(tmp_path)])
    (tmp_path / ".sigmadice/report.json").unlink()  # As in format 1.
    main(["report", str(tmp_path)])
    edited = (tmp_path / "report.html").read_bytes() + b"<p>Checked</p>"
    (tmp_path / "report.html").write_bytes(edited)
    with pytest.raises(SystemExit, match=r"report\.html: already exists"):
        main(["report", str(tmp_path)])
    assert (tmp_path / "report.html").read_bytes() == edited


@pytest.mark.parametrize("rejected_index", [0, 1, 2])
def test_case_that_host_network_rejects_fails_alone(rejected_index, tmp_path):
    cases = create_cases(3)
    cases[rejected_index]["image"] = torch.zeros(3, 12, 12)
    with pytest.raises(InputError, match=r"1 case\(s\) failed(?s:.*)channels"):
        create_evaluator(tmp_path, cases, maps=False, previews=False).run()
    assert pd.read_csv(tmp_path / "failures.csv")["case"].tolist() == [rejected_index]
    assert set(pd.read_csv(tmp_path / "results.csv")["case"]) == {0, 1, 2} - {rejected_index}


def test_host_that_rejects_every_case_raises_its_own_exception():
    with pytest.raises(RuntimeError, match="channels"):
        create_evaluator(None, [{"image": torch.zeros(3, 12, 12)}] * 2).run()


def test_case_names_that_the_file_system_conflates_fail_the_second_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for offset, model_name in enumerate(["first", "second"]):
        (tmp_path / model_name).mkdir()
        for size, case_name in enumerate(["Scan", "scan"], 4):
            mask = np.zeros((12, 12), np.uint8)
            mask[offset:size, :size] = 255
            Image.fromarray(mask).save(f"{model_name}/{case_name}.png")
    if len(list((tmp_path / "first").iterdir())) < 2:
        pytest.skip("the file system of tmp_path ignores letter case")
    monkeypatch.setattr("sigmadice.runs.recorder.write_run_report", lambda root: root)
    main(["score", "first", "second", "--out", "sensitive"])
    assert sorted(pd.read_csv("sensitive/results.csv")["case"]) == ["Scan", "scan"]
    monkeypatch.setattr(RunDirectory, "is_case_sensitive", lambda _: False)
    with pytest.raises(SystemExit, match="'Scan' and 'scan' differ only in letter case"):
        main(["score", "first", "second", "--out", "insensitive"])
    assert pd.read_csv("insensitive/results.csv")["case"].tolist() == ["Scan"]


def test_calibrate_names_the_cause_if_every_case_failed(tmp_path, monkeypatch):
    def refuse_label(*arguments):
        raise InputError("the label is a copy")

    monkeypatch.setattr("sigmadice.runs.recorder.check_case_label", refuse_label)
    with pytest.raises(InputError, match="4 case"):
        create_evaluator(tmp_path / "run").run()
    (tmp_path / "configs").mkdir()
    with pytest.raises(SystemExit, match="every case of the run failed.*the label is a copy"):
        main(["calibrate", str(tmp_path / "run"), "--bundle", str(tmp_path)])
