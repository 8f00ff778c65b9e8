"""The content of a calibration file."""

from typing import Literal

from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.review.bounds import MetricBound
from sigmadice.review.ood.detector import InputReference
from sigmadice.review.stored_model import StoredModel


class HeldOutCase(StoredModel):
    """The cross-validation result of one calibration case, whose patient was left out of the conformal factors.

    Attributes:
        patient: An anonymous index that the cases of one patient share.
        flagged: Whether an empty mask or an unlearnt class sends the case to review, whatever its bound.
        bound: The worst bound over the case's classes. None is an infinite distance.
        value: The worst observed value of the metric over the case's classes. None is an infinite distance.
    """

    patient: int
    flagged: bool
    bound: float | None
    value: float | None


class Calibration(StoredModel):
    """The review rule of one model and pipeline.

    Attributes:
        format: The version of the file format.
        weights: The digest of the model's weights.
        sampler: The name of the sampler.
        passes: The pass count of the calibration run. A run needs at least as many.
        classes: The names of the calibrated classes.
        tolerance: The tolerance of the surface Dice, in mm or pixels. None in format 1.
        fingerprint: The settings of the pipeline, by their dotted path. None in format 1.
        metric: The metric whose bound decides on review.
        level: The probability with which a bound holds.
        acceptable: The worst value of `metric` that needs no review. With None, no case is cleared.
        cases: The number of calibration cases.
        patients: The number of calibration patients.
        patients_known: False if the data names no patients, so that each image counts as one.
        bounds: The predictor and conformal factors of every metric that the calibration run has.
        reference: The distribution of the calibration images. None if the run had no images.
        trials: The cross-validation results, which estimate the rule's error rate.
        digests: The pixel digests of the calibration images.
        notes: Sentences for the worklist of every run that uses this calibration.
    """

    format: int = FORMAT_VERSIONS["calibration"]
    weights: str | None
    sampler: str
    passes: int | None
    classes: list[str]
    tolerance: float | None = None
    fingerprint: dict[str, str] | None = None
    metric: Literal["dice", "surface_dice", "hd95"]
    level: float
    acceptable: float | None
    cases: int
    patients: int
    patients_known: bool
    bounds: dict[Literal["dice", "surface_dice", "hd95"], MetricBound]
    reference: InputReference | None
    trials: list[HeldOutCase]
    digests: list[str]
    notes: list[str] | None = None
