"""The study file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from sigmadice.errors import format_unknown_name_error
from sigmadice.io.yaml_files import read_validated_yaml
from sigmadice.jobs.settings import CASE_INSENSITIVE, UNIQUE_LIST, JobSettings, NonEmptyString, NonNegativeInt32
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, SCENARIOS, Strategy

PATIENT_SOURCE_NAME = "patient"
# The name of a single unnamed data set, by the key that lists it.
DEFAULT_DATASET_NAMES = {"synthetic": "synthetic", "test": "external"}
DEFAULT_FOLD_COUNT = 3
CROSS_VALIDATION_SEEDS = (0, 1)
DEFAULT_MAX_SEED_COUNT = 4


def _check_scenario_name(name: str) -> str:
    if name not in SCENARIOS:
        raise ValueError(format_unknown_name_error("scenario", name, SCENARIOS))
    return name


ScenarioName = Annotated[str, CASE_INSENSITIVE, AfterValidator(_check_scenario_name)]
Percentage = Annotated[int, Field(ge=0, le=100_000)]


class StudySettings(JobSettings):
    """A study file with its defaults. docs/study.md defines the fields; paths are relative to the file."""

    patient: NonEmptyString
    synthetic: dict[NonEmptyString, NonEmptyString]
    test: dict[NonEmptyString, NonEmptyString] = {}
    bundle: NonEmptyString = "unet"
    scenarios: Annotated[list[ScenarioName], *UNIQUE_LIST] = list(SCENARIOS)
    levels: Annotated[list[Percentage], *UNIQUE_LIST] = [25, 50, 75, 100]
    strategies: Annotated[list[Annotated[Strategy, CASE_INSENSITIVE]], *UNIQUE_LIST] = [DEFAULT_STRATEGY]
    design: Annotated[Literal["cross_validation", "paper", "full"], CASE_INSENSITIVE] = "cross_validation"
    folds: int | None = Field(None, ge=2, le=100)
    splits: Annotated[list[NonNegativeInt32], *UNIQUE_LIST] = [0, 1, 2]
    max_seeds: int = Field(1, ge=1, le=1000)
    margin: float = Field(0.02, gt=0, lt=1)

    @property
    def possible_seeds(self) -> list[int]:
        """`seeds`, and then those that the sequential rule may add, in its order."""
        first_added_seed = max(self.seeds) + 1
        return [*self.seeds, *range(first_added_seed, first_added_seed + self.max_seeds - len(self.seeds))]

    @field_validator("synthetic", "test", mode="before")
    @classmethod
    def _normalize_datasets(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, list) or not value:
            raise ValueError("give one path, or several by name, as in {fatty: data/fatty, dense: data/dense}")
        paths_by_name = value if isinstance(value, dict) else {DEFAULT_DATASET_NAMES[str(info.field_name)]: value}
        normalized_names = [str(name).strip().casefold() for name in paths_by_name]
        if PATIENT_SOURCE_NAME in normalized_names or "" in normalized_names:
            raise ValueError(f"a data set needs a name, other than '{PATIENT_SOURCE_NAME}'")
        if len(set(normalized_names)) < len(normalized_names):
            raise ValueError("two data sets have names that differ only in case or spaces")
        return {str(name).strip(): path for name, path in paths_by_name.items()}

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if max(self.levels) > 100 and "addition" not in self.scenarios:
            raise ValueError(f"levels: {max(self.levels)} is above 100, which only the addition scenario allows")
        return self

    @model_validator(mode="after")
    def _apply_design(self) -> Self:
        """Check the keys that depend on the design, and give them their defaults."""
        given = set(self.model_fields_set)
        if "splits" in given and "design" not in given:
            self.design = "paper"
        if self.design == "cross_validation":
            if "splits" in given:
                raise ValueError("splits: under the design cross_validation, set 'folds' instead")
            self.folds = self.folds or DEFAULT_FOLD_COUNT
            self.splits = list(range(self.folds))
            if "seeds" not in given:
                self.seeds = list(CROSS_VALIDATION_SEEDS)
        elif self.folds:
            raise ValueError(f"folds: the design {self.design} has 'splits' instead")
        if "max_seeds" not in given:
            is_sequential = self.design == "cross_validation" and "seeds" not in given
            self.max_seeds = DEFAULT_MAX_SEED_COUNT if is_sequential else len(self.seeds)
        if self.max_seeds < len(self.seeds):
            raise ValueError(f"max_seeds: is {self.max_seeds}, but 'seeds' has {len(self.seeds)} already")
        if self.max_seeds > len(self.seeds) and self.design == "paper":
            raise ValueError("max_seeds: needs every seed in every split; set design to cross_validation or full")
        return self


def read_study_settings(study_path: Path) -> StudySettings:
    """Read a study file.

    Args:
        study_path: a YAML or JSON file.

    Returns:
        The validated settings.

    Raises:
        InputError: if a key is unknown, missing or invalid.
    """
    return read_validated_yaml(study_path, StudySettings)
