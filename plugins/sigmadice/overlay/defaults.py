"""What a bundle's files say about a run without overrides, to which `calibrate` compares the run that it is given."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from sigmadice.bundle.template import find_config_file, read_config
from sigmadice.errors import InputError
from sigmadice.overlay.attachment import OVERLAY_PATH, SETTING_PREFIX
from sigmadice.runs.fingerprint import describe_transforms
from sigmadice.runs.introspection import describe_network, describe_object
from sigmadice.sampling.checkpoints import compute_weights_digest, load_weights
from sigmadice.sampling.sampler import Sampler

WEIGHTS_PATTERNS = ("models/**/*.pt", "models/**/*.pth")


class BundleDefaults:
    """The components of a bundle's inference config, built without any data.

    A component that cannot be built, for example without the user's overrides, is unknown and is not compared.

    Args:
        bundle: the bundle's directory.
    """

    def __init__(self, bundle: Path) -> None:
        self.bundle = bundle.resolve()
        overlay = read_config(bundle / OVERLAY_PATH) if (bundle / OVERLAY_PATH).is_file() else {}
        config_name = overlay.get("uncertainty_handler", {}).get("config", "inference")
        try:
            config = read_config(find_config_file(bundle, config_name))
        except InputError:
            config = {}
        settings = {name: value for name, value in overlay.items() if name.isidentifier()}
        self.parser = ConfigParser(config | settings | {"bundle_root": str(self.bundle)})
        metadata_path = bundle / "configs/metadata.json"
        self.parser["_meta_"] = read_config(metadata_path) if metadata_path.is_file() else {}
        self.network = self._build_component("network_def", "network")

    def check_weights(self, run: Mapping[str, Any], run_directory: Path) -> None:
        """Check that the run was made with one of the bundle's weights files.

        Args:
            run: the content of run.json.
            run_directory: where it came from, for the error message.

        Raises:
            InputError: if the bundle's weights are known and the run has others.
        """
        digest = (run.get("fingerprint") or {}).get("weights")
        if digest is None and run.get("weights") and "ensemble" in run["sampler"]:
            return  # Format 1 has only one digest for all members.
        has_weights = False
        for bundle_digest in self._compute_weights_digests():
            if bundle_digest == (digest or run.get("weights")):
                return
            has_weights = True
        if has_weights:
            raise InputError(
                f"{run_directory}: is a run of other weights than those of the bundle {self.bundle}; "
                "run this bundle on the labelled cases, and calibrate on that run"
            )

    def describe_run(self, run: Mapping[str, Any]) -> dict[str, Any]:
        """Describe a run of the bundle without overrides.

        Args:
            run: the run.json of a run that has passed `check_weights`.

        Returns:
            The keys of that default run's run.json whose values are known.
        """
        description: dict[str, Any] = {"fingerprint": self._compute_partial_fingerprint()}
        for name in ("passes", "tolerance"):
            if isinstance(value := self._get_setting(name), int | float):
                description[name] = value
        is_ensemble = self._get_setting("checkpoints") or "ensemble" in run["sampler"]
        if not is_ensemble and next(self._compute_weights_digests(), None) is not None:
            description["weights"] = run.get("weights")
        if isinstance(sampler := self._get_setting("sampler"), str | list) and sampler != "auto":
            with contextlib.suppress(InputError):
                is_fast = bool(self._get_setting("fast"))
                description["sampler"] = replace(Sampler.from_name(sampler), fast=is_fast).identity
        return description

    def _compute_partial_fingerprint(self) -> dict[str, str]:
        fingerprint: dict[str, str] = {}
        if isinstance(self.network, nn.Module):
            fingerprint |= dict(describe_network("network", self.network))
            if "_hook(" in repr(self.parser.get()):
                del fingerprint["network.hooks"]  # `initialize` may register some, and is not evaluated here.
        if (transform := self._build_component("dataset::transform", "dataloader::transform")) is not None:
            fingerprint |= dict(describe_transforms("preprocessing", transform))
        if (transform := self._build_component("evaluator::postprocessing")) is not None:
            fingerprint |= dict(describe_transforms("postprocessing", transform))
        if (inferer := self._build_component("evaluator::inferer")) is not None:
            fingerprint |= dict(describe_object("inferer", inferer))
        return fingerprint

    def _get_setting(self, name: str) -> Any:
        return self._build_component(SETTING_PREFIX + name, name)

    def _build_component(self, *config_ids: str) -> Any:
        """Return the component with the first of `config_ids` that the config has, or None."""
        search_path = list(sys.path)
        sys.path.insert(0, str(self.bundle))  # The host's `scripts` package.
        try:
            config_id = next((config_id for config_id in config_ids if config_id in self.parser), None)
            return None if config_id is None else self.parser.get_parsed_content(config_id)
        except (Exception, SystemExit):
            return None
        finally:
            sys.path[:] = search_path

    def _compute_weights_digests(self) -> Iterator[str]:
        if not isinstance(self.network, nn.Module):
            return
        paths = [self._build_component(config_id) for config_id in _find_config_ids(self.parser.get(), "load_path")]
        paths += [path for pattern in WEIGHTS_PATTERNS for path in sorted(self.bundle.glob(pattern))]
        for path in dict.fromkeys(Path(path) for path in paths if isinstance(path, str | Path)):
            with contextlib.suppress(InputError):
                yield compute_weights_digest([load_weights(self.network, path)])


def _find_config_ids(config: Any, name: str, prefix: str = "") -> Iterator[str]:
    """Yield the ids of all keys called `name`, at any depth."""
    if not isinstance(config, dict | list):
        return
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if key == name:
            yield f"{prefix}{key}"
        yield from _find_config_ids(value, name, f"{prefix}{key}::")
