"""The settings that study files and comparison files share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator

# The train settings that each job sets itself, with the key of the user's file that controls each, if one does.
RESERVED_TRAIN_SETTINGS = {
    "dataset_dir": "patient",
    "synthetic_dir": "synthetic",
    "p": "levels",
    "q": "levels",
    "strategy": "strategies",
    "folds": "folds",
    "split": "splits",
    "seed": "seeds",
    "threads": "threads_per_model",
    "device": "compute",
    **{name: name for name in ("crop", "negatives", "structures", "passes")},
    **dict.fromkeys(("bundle_root", "output_dir", "cache_dir", "progress", "previews", "limit", "report", "holdout")),
}


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_unique(values: list) -> list:
    if len(set(values)) < len(values):
        raise ValueError("a value appears twice")
    return values


def _convert_integer_to_string(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _convert_to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


NonEmptyString = Annotated[str, BeforeValidator(_convert_integer_to_string), Field(min_length=1)]
NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]
CASE_INSENSITIVE = BeforeValidator(_convert_to_lowercase)
UNIQUE_LIST = (Field(min_length=1, max_length=1000), BeforeValidator(_ensure_list), AfterValidator(_check_unique))


class JobSettings(BaseModel):
    """How and where models are trained. The fields are keys of the user's file, defined in docs/study.md."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    seeds: Annotated[list[NonNegativeInt32], *UNIQUE_LIST] = [0, 1, 2]
    passes: int = Field(20, ge=2, le=1000)
    negatives: Annotated[Literal["exclude", "include"], CASE_INSENSITIVE] = "exclude"
    train: dict[str, JsonValue] = {}
    crop: int | None = Field(None, ge=8)
    structures: Annotated[list[NonEmptyString], BeforeValidator(_ensure_list)] = []
    threads_per_model: int = Field(1, ge=1, le=1024)
    compute: Annotated[Literal["auto", "cpu", "gpu", "slurm"], CASE_INSENSITIVE] = "auto"
    workers: int | None = Field(None, ge=1, le=10_000)
    retries: int = Field(2, ge=0, le=100)
    slurm: dict[str, JsonValue] = {}

    @field_validator("train")
    @classmethod
    def _check_reserved_settings(cls, train_settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in map(str.lower, train_settings):
            if name in RESERVED_TRAIN_SETTINGS:
                controlling_key = RESERVED_TRAIN_SETTINGS[name]
                advice = f"; use the study's own key '{controlling_key}'" if controlling_key else ""
                raise ValueError(f"the study sets '{name}' for every model{advice}")
        return train_settings
