"""The description of a data set that every layout reader returns. It holds paths, not pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

OverlapPolicy = Literal["keep", "error", "first", "last"]
# Which structures count as not drawn: those that a label file lacks, those and the empty ones, or none.
UndrawnPolicy = Literal["missing", "missing_or_empty", "error"]
# What numbers a data set's classes: the values in its label images, the alphabetical order of the structure names in
# its label files, the `structures` of a data set file or a bundle, or the `structures` that the command was given.
ClassOrigin = Literal["stored", "alphabetical", "configured", "command"]


@dataclass(frozen=True)
class ImageSource:
    """Where an image or a label is stored, and how to interpret it.

    Attributes:
        paths: one file, one file per channel or structure, or the slices of a DICOM series.
        reader: the reader to use, if the files do not determine it.
        problem: an error that was found while listing the data set, which loading raises.
        modality: the DICOM code of an image's modality, as the data set declares it.
        spacing: (x, y) in mm, for an image whose file gives none.
        structures: for a file of named structures, the names that become classes 1, 2, ...
        overlap: which of `structures` keeps a voxel that two of them cover; with "keep", both do.
        classes: for a label image, the stored values that become classes 1, 2, ...
        threshold: for a floating-point mask, the value above which a pixel is foreground.
        named_values: for a label image, the stored values that have a name; any other is an error.
        channel_modalities: for an image, the DICOM code of each channel, or "" where it is unknown.
        file_structures: for the reader "structure_files", the name of the structure in each of `paths`.
    """

    paths: tuple[Path, ...]
    reader: Literal["", "empty", "msynth", "osirix", "structure_files"] = ""
    problem: str = ""
    modality: str = ""
    spacing: tuple[float, ...] = ()
    structures: tuple[str, ...] = ()
    overlap: OverlapPolicy = "error"
    classes: tuple[int, ...] = ()
    threshold: float = 0.0
    named_values: tuple[int, ...] = ()
    channel_modalities: tuple[str, ...] = ()
    file_structures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    """One image and its annotations.

    Attributes:
        name: unique in its data set.
        patient: the patient id.
        image: the image's files.
        label: the reference segmentation, if there is one.
        raters: the segmentations of individual raters.
        location: the lesion's voxel (x, y[, z]), if it is given.
        subgroups: the case's level of each subgroup variable.
        label_value_map: (loaded value, new value) pairs, by which `load_scan` renumbers the label and the raters.
        undrawn_if_empty: the loaded values whose absence from the label means "not drawn", instead of "not there".
    """

    name: str
    patient: str
    image: ImageSource
    label: ImageSource | None = None
    raters: tuple[ImageSource, ...] = ()
    location: tuple[float, ...] | None = None
    subgroups: Mapping[str, str] = field(default_factory=dict)
    label_value_map: tuple[tuple[int, int], ...] = ()
    undrawn_if_empty: tuple[int, ...] = ()

    @property
    def label_sources(self) -> tuple[ImageSource, ...]:
        """The label, if there is one, and then the raters."""
        return (self.label, *self.raters) if self.label else self.raters

    @property
    def sources(self) -> tuple[ImageSource, ...]:
        """The image, and then `label_sources`."""
        return (self.image, *self.label_sources)


@dataclass(frozen=True)
class DataSet:
    """The cases under one path.

    Attributes:
        path: the directory or file that was listed.
        layout: the name of the detected layout.
        cases: one entry per image.
        patients_known: false if no patient id was found, so that each image counts as one patient.
        class_names: the name of each label value; empty if the labels have no names.
        notes: sentences for the user about what was excluded or assumed.
        class_origin: what determined the keys of `class_names`.
    """

    path: Path
    layout: str
    cases: tuple[Case, ...]
    patients_known: bool = False
    class_names: Mapping[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    class_origin: ClassOrigin = "stored"
