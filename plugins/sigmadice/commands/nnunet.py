"""Add uncertainty to a trained nnU-Net, calibrate it, or export data for it."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sigmadice.commands.calibrate import add_rule_arguments
from sigmadice.errors import InputError
from sigmadice.nnunet import TRAINER_DIRECTORY

if TYPE_CHECKING:
    from sigmadice.nnunet.ensemble import FoldEnsemble
    from sigmadice.nnunet.runner import CaseRunner

DEFAULT_CHECKPOINT = "checkpoint_final.pth"
DEFAULT_STEP_SIZE = 0.5
# The options of `export` that are settings of a bundle's train config.
TRAINING_SETTING_NAMES = ("p", "q", "split", "crop", "negatives", "structures")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the actions of `sigmadice nnunet`, and their arguments.

    Args:
        parser: The command's parser.
    """
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    def add_action(name: str, run_action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        # The function's docstring is the action's help text.
        action_parser = subparsers.add_parser(name, help=run_action.__doc__, description=run_action.__doc__)
        action_parser.set_defaults(run_action=run_action)
        return action_parser

    _add_predict_arguments(add_action("predict", _run_predict))
    _add_calibrate_arguments(add_action("calibrate", _run_calibrate))
    _add_export_arguments(add_action("export", _run_export))
    add_action("trainers", _print_trainer_directory)


def run(arguments: argparse.Namespace) -> None:
    """Run the selected action.

    Args:
        arguments: The parsed command line.
    """
    arguments.run_action(arguments)


def _parse_non_negative_integer(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a non-negative integer")
    return int(text)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    model_group = parser.add_mutually_exclusive_group(required=True)
    model_group.add_argument("-m", type=Path, metavar="MODEL", help="the directory that contains fold_0, fold_1, ...")
    model_group.add_argument(
        "-d", metavar="DATASET", help="the model's data set in nnUNet_results, with -c, -tr and -p"
    )

    nnunet_group = parser.add_argument_group("as in nnUNetv2_predict")
    nnunet_group.add_argument("-c", metavar="CONFIGURATION")
    nnunet_group.add_argument("-tr", default="nnUNetTrainer", metavar="TRAINER")
    nnunet_group.add_argument("-p", default="nnUNetPlans", metavar="PLANS")
    nnunet_group.add_argument("-f", nargs="+", default=[], metavar="FOLD", help="default: all trained folds")
    nnunet_group.add_argument("-chk", default=DEFAULT_CHECKPOINT)
    nnunet_group.add_argument("-step_size", type=float, default=DEFAULT_STEP_SIZE)
    nnunet_group.add_argument("-prev_stage_predictions", type=Path, metavar="DIR")
    nnunet_group.add_argument("-device", choices=["cuda", "cpu", "mps"], help="default: cuda if available, else cpu")
    nnunet_group.add_argument(
        "-npp", type=_parse_non_negative_integer, default=3, help="threads that read and preprocess"
    )
    nnunet_group.add_argument(
        "-nps", type=_parse_non_negative_integer, default=3, help="threads that export and measure"
    )
    for flag in ("--disable_tta", "--not_on_device", "--disable_progress_bar", "--verbose"):
        nnunet_group.add_argument(flag, action="store_true")

    parser.add_argument("--sampler", choices=["auto", "folds", "dropout", "sde", "tta"], default="auto")
    parser.add_argument("--passes", type=int, default=20, metavar="N", help="for dropout, sde and tta (default: 20)")
    parser.add_argument("--seed", type=_parse_non_negative_integer, default=0, metavar="S")
    parser.add_argument("--patients", type=Path, metavar="CSV", help="a table with case, patient and any subgroups")


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", type=Path, required=True, metavar="IMAGES", help="the input directory")
    parser.add_argument("-o", type=Path, required=True, metavar="OUT", help="the output directory")
    _add_model_arguments(parser)
    parser.add_argument("--save_probabilities", action="store_true")
    parser.add_argument("--continue_prediction", "--c", action="store_true")
    parser.add_argument("-num_parts", type=_parse_non_negative_integer, default=1)
    parser.add_argument("-part_id", type=_parse_non_negative_integer, default=0)
    parser.add_argument("--labels", type=Path, metavar="DIR", help="the labels against which the masks are scored")
    parser.add_argument(
        "--expected",
        nargs="+",
        default=[],
        metavar="NAME",
        help="classes whose empty mask is always flagged for review",
    )
    parser.add_argument("--acceptable", type=float, metavar="X", help="overrides the calibration's acceptable value")
    parser.add_argument("--no-maps", action="store_true", help="write only masks, tables and the worklist")


def _add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "--raw", type=Path, metavar="DIR", help="the model's training data set (default: in nnUNet_raw)"
    )
    run_group = parser.add_mutually_exclusive_group()
    run_group.add_argument(
        "--out", type=Path, metavar="DIR", help="the output directory for the cross-validation's tables and worklist"
    )
    run_group.add_argument(
        "--run",
        dest="run_directory",
        type=Path,
        metavar="DIR",
        help="a labelled run to use instead of cross-validation",
    )
    add_rule_arguments(parser)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the patient data, in any layout")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="such as $nnUNet_raw/Dataset501_Name")
    parser.add_argument("--synthetic", metavar="DATA", help="the synthetic data, in any layout")
    parser.add_argument("--p", type=float, default=100, help="percent of the patient training pool (default: 100)")
    parser.add_argument("--q", type=float, default=0, help="synthetic images, in percent of that pool (default: 0)")
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--crop", type=int, metavar="SIZE")
    parser.add_argument("--negatives", choices=["include", "exclude"], default="include")
    parser.add_argument("--structures", nargs="+", default=[], metavar="NAME")
    parser.add_argument(
        "--cross-validate", action="store_true", help="validate each fold on a fifth of the training patients"
    )


def _run_predict(arguments: argparse.Namespace) -> None:
    """Write the masks of nnUNetv2_predict, with uncertainty maps, tables and a worklist."""
    if arguments.part_id >= arguments.num_parts:
        raise InputError(f"-part_id is {arguments.part_id}, expected less than -num_parts ({arguments.num_parts})")
    runner, ensemble = _load_runner_and_ensemble(arguments, arguments.save_probabilities)
    from sigmadice.nnunet.listing import list_cases
    from sigmadice.nnunet.prediction import predict_cases

    dataset = list_cases(arguments.i, arguments.labels, arguments.patients, runner.model.predictor.dataset_json)
    case_slice = slice(arguments.part_id, None, arguments.num_parts)
    predict_cases(
        runner,
        ensemble,
        dataset,
        arguments.o,
        case_slice,
        arguments.continue_prediction,
        expected=arguments.expected,
        acceptable=arguments.acceptable,
        maps=not arguments.no_maps,
    )


def _run_calibrate(arguments: argparse.Namespace) -> None:
    """Fit a calibration on the model's cross-validation, and store it in the model's directory."""
    runner, ensemble = _load_runner_and_ensemble(arguments)
    from sigmadice.nnunet.calibration import cross_validate, list_training_cases, read_held_out_run, save_calibration
    from sigmadice.report.worklist.summary import describe_calibration
    from sigmadice.review.metrics import get_metric

    get_metric(arguments.metric).check_acceptable(arguments.acceptable)
    if arguments.run_directory:
        labelled_run = read_held_out_run(ensemble, arguments.run_directory)
    else:
        dataset = list_training_cases(runner.model, arguments.raw, arguments.patients)
        labelled_run = cross_validate(runner, ensemble, dataset, arguments.out)
    calibration, path = save_calibration(
        labelled_run,
        ensemble,
        _has_default_options(arguments),
        acceptable=arguments.acceptable,
        level=arguments.level,
        metric=arguments.metric,
    )
    print(*calibration.notes or (), *describe_calibration(calibration), f"Stored in {path}", sep="\n")


def _run_export(arguments: argparse.Namespace) -> None:
    """Write D(p,q) as an nnU-Net data set that never validates on synthetic images."""
    if arguments.q and not arguments.synthetic:
        raise InputError("--q needs --synthetic")
    from sigmadice.bundle.mirroring import choose_mirror_axes
    from sigmadice.bundle.settings import validate_settings
    from sigmadice.bundle.training_data import TrainingData
    from sigmadice.nnunet.export import export_dataset

    settings = {name: getattr(arguments, name) for name in TRAINING_SETTING_NAMES}
    data = TrainingData(arguments.data, arguments.synthetic, **validate_settings(settings))
    export_dataset(data, arguments.out, arguments.cross_validate)
    counts = f"{len(data.mix.patient)} patient and {len(data.mix.synthetic)} synthetic images"
    print(*data.notes, f"Wrote {counts}, and {len(data.parts.test)} test images, to {arguments.out}", sep="\n")
    if len(choose_mirror_axes(data)) < data.plan.image_dims:
        print(
            "The labels depend on the side: train with -tr nnUNetTrainerFitted, since nnUNetTrainer mirrors every axis."
        )


def _print_trainer_directory(_: argparse.Namespace) -> None:
    """Print the directory for nnUNet_extTrainer."""
    print(TRAINER_DIRECTORY)


def _has_default_options(arguments: argparse.Namespace) -> bool:
    """Return whether every option that changes the predictions has its default value."""
    return (
        not arguments.f
        and arguments.chk == DEFAULT_CHECKPOINT
        and arguments.step_size == DEFAULT_STEP_SIZE
        and not arguments.disable_tta
        and arguments.sampler == "auto"
    )


def _load_runner_and_ensemble(
    arguments: argparse.Namespace, save_probabilities: bool = False
) -> tuple["CaseRunner", "FoldEnsemble"]:
    if find_spec("nnunetv2") is None:
        raise InputError("this command needs nnU-Net; install it with: pip install 'sigmadice[nnunet]'")
    if not 0 < arguments.step_size <= 1:
        raise InputError(f"-step_size must be above 0 and at most 1, not {arguments.step_size:g}")
    if arguments.d and not arguments.c:
        raise InputError("-d needs -c, such as -c 3d_fullres")
    from sigmadice.nnunet.ensemble import FoldEnsemble
    from sigmadice.nnunet.model import find_model_directory, load_model
    from sigmadice.nnunet.runner import CaseRunner

    model = load_model(
        arguments.m or find_model_directory(arguments.d, arguments.tr, arguments.p, arguments.c),
        arguments.f,
        arguments.chk,
        arguments.device,
        tile_step_size=arguments.step_size,
        use_mirroring=not arguments.disable_tta,
        perform_everything_on_device=not arguments.not_on_device,
        verbose=arguments.verbose,
    )
    runner = CaseRunner(
        model,
        arguments.seed,
        arguments.prev_stage_predictions,
        arguments.npp,
        arguments.nps,
        save_probabilities,
        progress=not arguments.disable_progress_bar,
    )
    return runner, FoldEnsemble(model, list(model.weights), arguments.sampler, arguments.passes)
