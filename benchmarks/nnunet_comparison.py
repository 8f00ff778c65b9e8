"""Our bundles against nnU-Net, at equal wall time on the same cores and the same patients.

    python -m benchmarks.nnunet_comparison DATA --out DIR [--minutes 30]

The clock runs from a method's first command until its weights are saved, so it covers start-up and preprocessing.
Each schedule is fitted to its time. Our bundles also train for 1/32, 1/16, ... of it, each time from scratch, until
they reach nnU-Net's Dice on the validation patients. Test patients choose nothing. Run it again to resume.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from scipy import stats

from benchmarks.measurement import parse_absolute_path
from sigmadice.bundle.template import write_bundle
from sigmadice.bundle.training_data import TrainingData
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.io.files import read_json, write_json
from sigmadice.nnunet import TRAINER_DIRECTORY
from sigmadice.nnunet.export import export_dataset
from sigmadice.report.page import format_interval
from sigmadice.runs.reader import read_results

DATASET_NAME = "Dataset501_Compared"
TRAINER_NAME = "nnUNetTrainerFitted"
TIME_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
PROBE_STEP_COUNT = 100
CORE_COUNT = len(os.sched_getaffinity(0))


def run_command(*command: object, **environment: object) -> None:
    """Run a command with additional environment variables, and append its output to log.txt."""
    with (OPTIONS.out / "log.txt").open("a") as log:
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        if subprocess.run(list(map(str, command)), stdout=log, stderr=log, env=variables).returncode:
            raise InputError(f"{command[0]} failed; see {log.name}")


def measure_once(name: str, measure: Callable[[Path], dict]) -> dict:
    """Return the cached result of `measure` in the subdirectory `name`. An unfinished one starts again."""
    directory = OPTIONS.out / name
    if not (directory / "measured.json").is_file():
        print(f"Running {name}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        write_json(directory / "measured.json", measure(directory))
    return read_json(directory / "measured.json") | {"directory": directory}


def measure_nnunet(directory: Path) -> dict:
    """Train and test nnU-Net, and return its seconds, steps and validation Dice."""
    data = TrainingData(str(OPTIONS.data), split=OPTIONS.split)
    program_directory = OPTIONS.nnunet / "bin"
    raw_directory = directory / "raw" / DATASET_NAME
    configuration = "3d_fullres" if data.plan.image_dims == 3 else "2d"
    export_dataset(data, raw_directory)
    environment = {f"nnUNet_{name}": directory / name for name in ("raw", "preprocessed", "results")}
    environment |= {"nnUNet_extTrainer": TRAINER_DIRECTORY, "nnUNet_def_n_proc": CORE_COUNT}
    start_time = time.time()
    run_command(
        program_directory / "nnUNetv2_plan_and_preprocess",
        "-d",
        501,
        "-c",
        configuration,
        "-np",
        CORE_COUNT,
        "-npfp",
        CORE_COUNT,
        **environment,
    )
    # The trainer's clock starts after its imports, which take about as long as they do here.
    preprocessing_end_time = time.time()
    run_command(program_directory / "nnUNetv2_train", "--help", **environment)
    import_seconds = time.time() - preprocessing_end_time
    remaining_seconds = 60 * OPTIONS.minutes - (preprocessing_end_time - start_time) - import_seconds
    environment |= {"sigmadice_minutes": max(remaining_seconds, 1) / 60, "nnUNet_n_proc_DA": OPTIONS.augmenters}
    run_command(
        program_directory / "nnUNetv2_train",
        501,
        configuration,
        0,
        "-tr",
        TRAINER_NAME,
        "-device",
        OPTIONS.device,
        **environment,
    )
    model_directory = directory / "results" / DATASET_NAME / f"{TRAINER_NAME}__nnUNetPlans__{configuration}"
    seconds = (model_directory / "fold_0/checkpoint_final.pth").stat().st_mtime - start_time - import_seconds
    path_arguments = [
        "-m",
        model_directory,
        "-i",
        raw_directory / "imagesTs",
        "--labels",
        raw_directory / "labelsTs",
        "-o",
        directory / "test",
    ]
    run_command(
        program_directory / "sigmadice",
        "nnunet",
        "predict",
        *path_arguments,
        "-device",
        OPTIONS.device,
        "--no-maps",
        **environment,
    )
    log = "".join(path.read_text() for path in model_directory.glob("fold_0/training_log*"))
    steps = sum(int(line.split()[-1]) for line in log.splitlines() if "Steps in this epoch" in line)
    validation = read_json(model_directory / "fold_0/validation/summary.json")["metric_per_case"]
    dice = [metrics["Dice"] for case in validation for metrics in case["metrics"].values() if metrics["n_ref"]]
    return {"seconds": seconds, "steps": steps, "validation": sum(dice) / len(dice)}


def run_bundle(bundle_root: Path, config_name: str, **settings: object) -> None:
    """Run one of a bundle's configs in a new process."""
    settings |= {
        "config_file": bundle_root / f"configs/{config_name}.json",
        "bundle_root": bundle_root,
        "dataset_dir": OPTIONS.data,
    }
    settings |= {"device": OPTIONS.device, "threads": CORE_COUNT, "progress": False}
    run_command(sys.executable, "-m", "monai.bundle", "run", *(f"--{name}={value}" for name, value in settings.items()))


def train_bundle(bundle_name: str, steps: int, directory: Path) -> dict:
    """Train one of our bundles, and return its seconds and steps."""
    write_bundle(bundle_name, directory / "bundle", {"steps": steps, "split": OPTIONS.split, "calibrate": False})
    start_time = time.time()
    run_bundle(directory / "bundle", "train")
    return {"seconds": (directory / "bundle/models/model.pt").stat().st_mtime - start_time, "steps": steps}


def evaluate_part(directory: Path, part: str) -> pd.DataFrame:
    """Evaluate on `part` unless its results exist, and return the rows whose label holds the class."""
    if not (directory / part / "results.csv").is_file():
        run_bundle(
            directory / "bundle", "evaluate", part=part, output_dir=directory / part, previews=False, report=False
        )
    return read_results(directory / part).query("label_volume > 0")


def train_with_increasing_budgets(bundle_name: str, target_dice: float) -> Iterator[dict]:
    """Train for increasing fractions of the time until one reaches `target_dice`, and then for all of it."""
    single_step_run, latest_run = (
        measure_once(f"{bundle_name}_probe_{step_count}", partial(train_bundle, bundle_name, step_count))
        for step_count in (1, PROBE_STEP_COUNT)
    )
    has_reached_target = False
    for time_fraction in TIME_FRACTIONS:
        step_seconds = max(latest_run["seconds"] - single_step_run["seconds"], 0.01 * latest_run["seconds"]) / (
            latest_run["steps"] - 1
        )
        steps = round((60 * OPTIONS.minutes * time_fraction - single_step_run["seconds"]) / step_seconds)
        if (has_reached_target and (time_fraction < 1 or OPTIONS.short)) or (
            time_fraction < 1 and steps <= PROBE_STEP_COUNT
        ):
            continue
        latest_run = measure_once(f"{bundle_name}_{time_fraction:g}", partial(train_bundle, bundle_name, max(steps, 2)))
        validation = evaluate_part(latest_run["directory"], "validation")["dice"].mean()
        yield latest_run | {
            "validation": validation,
            "is_first": not has_reached_target and validation >= target_dice,
            "share": time_fraction,
        }
        has_reached_target |= validation >= target_dice


def create_table_row(method: str, run: dict, nnunet_rows: pd.DataFrame) -> dict:
    """Return a table row. The difference from nnU-Net is a mean over patients, with Student's 95 % interval."""
    cells = {"method": method, "minutes": run["seconds"] / 60, "steps": run["steps"], "validation": run["validation"]}
    if not (run.get("is_first") or run.get("share", 1) == 1):
        return cells
    rows = evaluate_part(run["directory"], "test")
    cells |= {"test": rows["dice"].mean(), **rows.groupby("class")["dice"].mean()}
    if rows.groupby("patient").size().to_dict() != nnunet_rows.groupby("patient").size().to_dict():
        raise InputError(f"{run['directory']}: was tested on other patients than nnU-Net")
    if method != "nnU-Net":
        differences = rows.groupby("patient")["dice"].mean() - nnunet_rows.groupby("patient")["dice"].mean()
        cells["test minus nnU-Net"] = format_interval(
            [differences.mean(), *stats.ttest_1samp(differences, 0).confidence_interval()], 3, True
        )
    return cells


def print_comparison() -> None:
    """Run what is unfinished, and print the table."""
    settings = {name: str(getattr(OPTIONS, name)) for name in ("data", "minutes", "split", "augmenters", "device")}
    settings["cores"] = str(CORE_COUNT)
    if not (OPTIONS.nnunet / "bin/nnUNetv2_train").is_file():
        raise InputError(f"{OPTIONS.nnunet}: not an environment with nnU-Net; `.ci/nnunet install` makes one")
    settings_path = OPTIONS.out / "settings.json"
    if any(OPTIONS.out.glob("*")) and not (settings_path.is_file() and read_json(settings_path) == settings):
        raise InputError(f"{OPTIONS.out}: holds other files than this comparison's; choose a new directory")
    write_json(settings_path, settings)
    reference = measure_once("nnunet", measure_nnunet)
    nnunet_rows = evaluate_part(reference["directory"], "test")
    table = [create_table_row("nnU-Net", reference, nnunet_rows)]
    verdicts = []
    for bundle_name in OPTIONS.bundles:
        verdicts.append(f"{bundle_name} did not reach nnU-Net's validation Dice.")
        for run in train_with_increasing_budgets(bundle_name, reference["validation"]):
            table.append(create_table_row(bundle_name, run, nnunet_rows))
            if run["is_first"]:
                verdicts[-1] = (
                    f"{bundle_name} reached nnU-Net's validation Dice in {run['seconds'] / 60:.1f} minutes, "
                    f"{run['seconds'] / reference['seconds']:.2f} of its time, with a test Dice of "
                    f"{table[-1]['test']:.3f} against {table[0]['test']:.3f}."
                )
    print(
        f"Mean Dice; {OPTIONS.device}, {CORE_COUNT} core(s); "
        f"{nnunet_rows['case'].nunique()} test cases of {nnunet_rows['patient'].nunique()} patients"
    )
    print(pd.DataFrame(table).to_string(index=False, na_rep="", float_format="{:.3f}".format), *verdicts, sep="\n")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "data", type=parse_absolute_path, metavar="DATA", help="a labelled data set that names its patients"
)
parser.add_argument("--out", type=parse_absolute_path, required=True, metavar="DIR")
parser.add_argument("--minutes", type=float, default=30, help="for each method (default: 30)")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--short", action="store_true", help="stop our bundles once they reach nnU-Net's Dice")
parser.add_argument("--split", type=int, default=0)
parser.add_argument("--bundles", nargs="*", default=["unet", "sde_unet"], choices=["unet", "sde_unet"])
parser.add_argument(
    "--nnunet", type=parse_absolute_path, default=Path(__file__).resolve().parents[1] / ".venv-nnunet", metavar="ENV"
)
parser.add_argument("--augmenters", type=int, default=0, help="nnU-Net's augmentation processes (default: none)")
OPTIONS = parser.parse_args()
with exit_on_input_error():
    print_comparison()
