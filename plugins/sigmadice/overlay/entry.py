"""The functions that an overlay's config calls. Stored overlays name `handler`, `host_files` and `own_cases`."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from sigmadice.bundle.loading import all_cases, labelled_cases
from sigmadice.bundle.settings import check_unknown_settings, get_raw_argument, validate_settings
from sigmadice.bundle.template import find_config_file, read_config
from sigmadice.bundle.workflow import get_running_workflow
from sigmadice.data.layouts import read_dataset
from sigmadice.data.plan import Plan
from sigmadice.errors import exit_on_input_error
from sigmadice.handlers import UncertaintyHandler
from sigmadice.overlay.metadata import get_channel_names, read_data_formats
from sigmadice.runs.case_listing import CaseListing
from sigmadice.sampling.checkpoints import load_weights
from sigmadice.sampling.copying import copy_network
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_checks import check_sampler

__all__ = ["handler", "host_files", "own_cases"]


@exit_on_input_error()
def handler(
    config: str,
    bundle_root: str,
    output_dir: str,
    cases: str | None,
    postprocessing: Callable | None,
    regions: Sequence[Sequence[int]] | None,
    **settings: Any,
) -> UncertaintyHandler:
    """Create the handler for a host bundle.

    Args:
        config: the file stem of the host's config, such as "inference".
        bundle_root: the host's directory.
        output_dir: the run directory.
        cases: a data set that replaces the host's own file list, or None.
        postprocessing: the evaluator's postprocessing.
        regions: the label values of each output channel if the channels overlap, and otherwise None.
        settings: further arguments of `UncertaintyHandler`.

    Returns:
        The handler, with the class names and the input format of the host's metadata.

    Raises:
        SystemExit: if a setting is unknown or invalid.
    """
    workflow = get_running_workflow()
    check_unknown_settings(workflow.parser.get(), host_ids=_read_host_config(config))
    formats = read_data_formats(workflow.config_root_path)
    channel_names = get_channel_names(formats)
    if settings.get("tolerance") is None:
        settings.pop("tolerance", None)  # The calibration's applies.
    settings |= validate_settings(settings)
    return UncertaintyHandler(
        str(output_dir),
        postprocessing,
        bundle_root=str(bundle_root),
        cases=None if cases is None else get_raw_argument("cases", cases),
        channel_names=channel_names,
        labels=dict(zip(channel_names, regions, strict=True)) if regions else None,
        declared=next(iter(formats.get("inputs", {}).values()), None),
        **settings,
    )


def host_files(config: str, cases: str | None) -> Any:
    """Evaluate the host's own file list, which the overlay has replaced with this call.

    Args:
        config: the file stem of the host's config.
        cases: the `cases` setting. If it is set, the host's list is not needed, and its files need not exist.

    Returns:
        The host's `dataset#data`, or an empty list.
    """
    if cases is not None:
        return []
    running_parser = get_running_workflow().parser
    parser = ConfigParser(copy.deepcopy(running_parser.get()), globals=running_parser.globals)
    parser["dataset#data"] = _read_host_config(config)["dataset"]["data"]
    return parser.get_parsed_content("dataset#data")


def _read_host_config(name: str) -> dict[str, Any]:
    return read_config(find_config_file(get_running_workflow().config_root_path.resolve().parent, name))


@exit_on_input_error()
def own_cases(
    cases: str | None, dataset_dir: str, bundle_root: str, plan: Plan, structures: Sequence[str], limit: int | None
) -> CaseListing:
    """List the cases for one of sigmadice's own bundles. With labels, they are those of its evaluate config.

    Args:
        cases: the `cases` setting, or None.
        dataset_dir: the data set to use without `cases`.
        bundle_root: the bundle's directory.
        plan: the bundle's plan.
        structures: the contours to use as labels.
        limit: the maximum number of cases, or None.

    Returns:
        The cases.

    Raises:
        SystemExit: if the data set cannot be read.
    """
    if cases and any(case.label for case in read_dataset(Path(cases), structures, check=False).cases):
        return labelled_cases(cases, bundle_root, plan, None, structures, limit)
    return all_cases(cases or dataset_dir, plan, limit)


def check_overlay_sampler(config: Path, sampler: str, passes: int, checkpoints: Sequence[Path]) -> None:
    """Check a sampler when the overlay is written, instead of at the first case.

    Args:
        config: the path of the host's config.
        sampler: the name of the sampler. "auto" stands for an ensemble of `checkpoints`.
        passes: the number of passes.
        checkpoints: the weights files of an ensemble's members.

    Raises:
        InputError: if the network does not support the sampler, or a checkpoint does not fit it.
    """
    selected_sampler = Sampler(ensemble=True) if sampler == "auto" else Sampler.from_name(sampler)
    parser = ConfigParser(read_config(config) | {"bundle_root": str(config.parents[1])})
    try:
        network = parser.get_parsed_content("network_def")
    except (Exception, SystemExit):
        return  # It needs the host's own scripts or the user's overrides. The run makes the same check.
    if isinstance(network, nn.Module):
        members = [load_weights(copy_network(network), path) for path in checkpoints]
        check_sampler(members or [network], selected_sampler, passes)
