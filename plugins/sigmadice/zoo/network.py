"""Export of a bundle's network as TorchScript, and verification of a package's networks against the original."""

import logging
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import monai.bundle
import torch
from torch import nn

from sigmadice.bundle import record
from sigmadice.bundle.template import find_config_file
from sigmadice.data.plan import Plan
from sigmadice.errors import InputError, describe_root_cause
from sigmadice.sampling.checkpoints import load_weights
from sigmadice.zoo.privacy import remove_source_paths

TORCHSCRIPT_PATH = Path("models/model.ts")
LOGIT_TOLERANCE = 1e-4  # both relative and absolute


def load_network(bundle: Path) -> nn.Module:
    """Build the `network_def` of a bundle's inference config, and load the bundle's weights.

    Args:
        bundle: The bundle's directory.

    Returns:
        The network, in evaluation mode.

    Raises:
        InputError: If the config builds no network, or the weights cannot be loaded into it.
    """
    parser = monai.bundle.ConfigParser()
    with _translate_monai_errors(f"{bundle}: its inference config builds no network"):
        parser.read_config(find_config_file(bundle, "inference"))
        parser.read_meta(bundle / record.METADATA_PATH)
        network = parser.get_parsed_content("network_def")
    return load_weights(network, bundle / record.WEIGHTS_PATH).eval()


def export_torchscript(package_directory: Path, plan: Plan) -> bool:
    """Write a package's network to `TORCHSCRIPT_PATH`, without the paths of its source files.

    Args:
        package_directory: The package's root, which already has its configs and weights.
        plan: The bundle's plan. A network that cannot be scripted, such as SwinUNETR, is traced on one of its patches.

    Returns:
        Whether the network was traced.

    Raises:
        InputError: If MONAI cannot export the network.
    """
    with _translate_monai_errors("the network cannot be exported as TorchScript"):
        config_path = find_config_file(package_directory, "inference")
        export = partial(monai.bundle.ckpt_export, config_file=str(config_path), bundle_root=str(package_directory))
        is_traced = False
        try:
            export()
        except Exception:
            export(use_trace=True, input_shape=(1, plan.in_channels, *plan.patch_size))
            is_traced = True
    remove_source_paths(package_directory / TORCHSCRIPT_PATH)
    return is_traced


def check_archive(archive_path: Path, package_name: str, original_network: nn.Module, plan: Plan) -> None:
    """Extract a package to a temporary directory, and load both of its networks as a user of the zoo would.

    Args:
        archive_path: The ZIP file.
        package_name: The name of the directory inside it.
        original_network: The bundle's network, whose logits on one random patch both must reproduce.
        plan: The bundle's plan, which gives the shape of that patch.

    Raises:
        InputError: If the package fails MONAI's checks, or one of its networks gives other logits.
    """
    patch = torch.randn(1, plan.in_channels, *plan.patch_size, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(prefix="sigmadice-") as parent_directory, zipfile.ZipFile(archive_path) as archive:
        archive.extractall(parent_directory)
        package_directory = Path(parent_directory, package_name)
        with _translate_monai_errors("the package fails MONAI's checks"), torch.no_grad():
            monai.bundle.verify_net_in_out(
                "network_def",
                meta_file=str(package_directory / record.METADATA_PATH),
                config_file=str(find_config_file(package_directory, "inference")),
                device="cpu",
            )
            eager_network: Any = monai.bundle.load(package_name, bundle_dir=parent_directory, device="cpu")
            script_and_extras: Any = monai.bundle.load(
                package_name, bundle_dir=parent_directory, device="cpu", load_ts_module=True
            )
            expected_logits = original_network(patch)
            for path, network in ((record.WEIGHTS_PATH, eager_network), (TORCHSCRIPT_PATH, script_and_extras[0])):
                logits = network.eval()(patch)
                if not torch.allclose(logits, expected_logits, rtol=LOGIT_TOLERANCE, atol=LOGIT_TOLERANCE):
                    raise InputError(f"{path} gives other logits than the bundle; all configs must build one network")


@contextmanager
def _translate_monai_errors(message_prefix: str) -> Iterator[None]:
    """Convert any exception to an `InputError`, and suppress logs and warnings.

    MONAI's tools log their arguments, and torch warns that TorchScript, which the zoo requires, is deprecated.
    """
    original_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise InputError(f"{message_prefix}: {describe_root_cause(error)}") from None
    finally:
        logging.disable(original_level)
