"""The comparison file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sigmadice.bundle.template import read_train_settings
from sigmadice.compare.networks import NETWORK_TEMPLATES, REDUCED_PAPER_FEATURES
from sigmadice.errors import format_unknown_name_error
from sigmadice.io.yaml_files import read_validated_yaml
from sigmadice.jobs.settings import UNIQUE_LIST, JobSettings, NonEmptyString, NonNegativeInt32
from sigmadice.jobs.train_settings import pin_train_settings
from sigmadice.stats.methods import METHODS


def _check_method_name(name: str) -> str:
    if name not in METHODS:
        raise ValueError(format_unknown_name_error("method", name, METHODS))
    return name


class ComparisonSettings(JobSettings):
    """A comparison file with its defaults. docs/compare.md defines the fields; `data` is relative to the file."""

    data: NonEmptyString
    methods: Annotated[list[Annotated[str, AfterValidator(_check_method_name)]], *UNIQUE_LIST] = list(METHODS)
    split: NonNegativeInt32 = 0
    part: Literal["test", "validation"] = "test"
    budget: Literal["time", "steps"] = "time"
    members: int = Field(5, ge=2, le=100)
    slice_passes: Annotated[list[Annotated[int, Field(ge=2, le=1000)]], *UNIQUE_LIST] = [10, 20, 50]

    @model_validator(mode="after")
    def _check_train_settings(self) -> Self:
        known_names = set()
        for network in self.networks:
            known_names |= set(read_train_settings(NETWORK_TEMPLATES[network].bundle_name))
        known_names -= {"preset", "network_name"}  # The methods select the networks.
        for name in self.train:
            if name not in known_names:
                raise ValueError(f"train: {format_unknown_name_error('setting', name, known_names)}")
        return self

    @property
    def networks(self) -> list[str]:
        """The distinct keys of `NETWORK_TEMPLATES` that `methods` need."""
        return list(dict.fromkeys(METHODS[name].network for name in self.methods))

    def get_train_settings(self, network: str) -> dict[str, Any]:
        """Combine the user's train settings with those that select a network.

        Args:
            network: a key of `NETWORK_TEMPLATES`.

        Returns:
            Settings for that network's bundle. Those that only other bundles have are omitted.
        """
        template = NETWORK_TEMPLATES[network]
        default_settings = read_train_settings(template.bundle_name)
        settings: dict[str, Any] = {name: value for name, value in self.train.items() if name in default_settings}
        # Without postprocessing, the methods differ only in their networks.
        settings = pin_train_settings(default_settings, {"postprocess": False} | settings)
        if network == "sde_paper":
            # This network takes slices, so only the first two of a volume's three sizes apply.
            for name in ("patch_size", "spacing"):
                if isinstance(settings.get(name), list):
                    settings[name] = settings[name][:2]
            settings["spatial_dims"] = 2
            if not settings.get("features") and settings.get("capacity") != "large":
                settings["features"] = list(REDUCED_PAPER_FEATURES)
        data_settings = {name: getattr(self, name) for name in ("crop", "negatives", "structures", "split")}
        return settings | data_settings | template.train_settings | {"threads": self.threads_per_model}


def read_comparison_settings(comparison_path: Path) -> ComparisonSettings:
    """Read a comparison file.

    Args:
        comparison_path: a YAML or JSON file.

    Returns:
        The validated settings.

    Raises:
        InputError: if a key is unknown, missing or invalid.
    """
    return read_validated_yaml(comparison_path, ComparisonSettings)
