"""A case with its pixels in memory."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sigmadice.data.cases import Case, ImageSource
from sigmadice.data.class_matching import LabelMapping, find_label_values
from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.loading import load_image, load_label

DIGEST_LENGTH = 32


@dataclass(frozen=True)
class Scan:
    """A loaded case.

    Attributes:
        name: the case name.
        patient: the patient id.
        digest: `compute_pixel_digest` of `full_image`.
        full_image: the image as it is stored.
        image: the part to segment: `full_image`, or a crop of it.
        label: (x, y[, z]) class numbers on the grid of `image`, if the case has a label. Structures that overlap
            are (layer, x, y[, z]); see `label_layers`.
        raters: the same for each rater.
        subgroups: the case's level of each subgroup variable.
        source: the files of `full_image`.
        label_source: the files of `label`.
        undrawn_classes: the class numbers of which `label` says nothing, because they were not drawn.
    """

    name: str
    patient: str
    digest: str
    full_image: Image
    image: Image
    label: np.ndarray | None = None
    raters: tuple[np.ndarray, ...] = ()
    subgroups: Mapping[str, str] = field(default_factory=dict)
    source: ImageSource | None = None
    label_source: ImageSource | None = None
    undrawn_classes: tuple[int, ...] = ()

    def get_drawn_label(self, values: Collection[int]) -> np.ndarray | None:
        """Get the label against which a class is scored.

        Args:
            values: the class's label values. A region has several.

        Returns:
            `label`, or None if the case has none or one of `values` was not drawn.
        """
        return self.label if set(values).isdisjoint(self.undrawn_classes) else None

    def renumber_classes(self, mapping: LabelMapping) -> "Scan":
        """Renumber the label, the raters and the undrawn classes.

        Args:
            mapping: the new value of each class.

        Returns:
            The renumbered scan.

        Raises:
            InputError: if a label holds a value that `mapping` lacks.
        """
        return replace(
            self,
            label=None if self.label is None else mapping.convert_label(self.label),
            raters=tuple(map(mapping.convert_label, self.raters)),
            undrawn_classes=tuple(sorted({mapping.values.get(value, 0) for value in self.undrawn_classes} - {0})),
        )

    def crop(self, box: tuple[slice, ...]) -> "Scan":
        """Crop the image, the label and the raters.

        Args:
            box: a voxel range per axis. Beyond the image, edge pixels are repeated and labels are 0.

        Returns:
            A scan with the same `full_image`.
        """
        grid = Grid.from_image(self.image)
        cropped_grid = grid.crop(box)
        channel_indices = np.arange(len(self.image.array))
        voxel_indices = [
            np.arange(extent.start, extent.stop).clip(0, size - 1) for extent, size in zip(box, grid.shape, strict=True)
        ]
        array = self.image.array[np.ix_(channel_indices, *voxel_indices)]
        return replace(
            self,
            image=replace(self.image, array=array, affine=cropped_grid.affine),
            label=None if self.label is None else resample(self.label, grid, cropped_grid),
            raters=tuple(resample(rater, grid, cropped_grid) for rater in self.raters),
        )


def load_scan(case: Case) -> Scan:
    """Read the image, label and raters of a case.

    Args:
        case: the files to read.

    Returns:
        The uncropped scan, with labels renumbered by `case.label_value_map`.

    Raises:
        InputError: if a file is unreadable, or a label does not fit the image.
    """
    image = load_image(case.image)
    label = load_label(case.label, image) if case.label else None
    raters = tuple(load_label(rater, image) for rater in case.raters)
    scan = Scan(
        name=case.name,
        patient=case.patient,
        digest=compute_pixel_digest(image),
        full_image=image,
        image=image,
        label=label,
        raters=raters,
        subgroups=case.subgroups,
        source=case.image,
        label_source=case.label,
        undrawn_classes=() if label is None else find_undrawn_classes(case, label),
    )
    return scan.renumber_classes(LabelMapping(dict(case.label_value_map))) if case.label_value_map else scan


def find_undrawn_classes(case: Case, label: np.ndarray) -> tuple[int, ...]:
    """List the classes that were not drawn for a case.

    Args:
        case: the case.
        label: its whole label, from `load_label`.

    Returns:
        The sorted class numbers.
    """
    if not case.undrawn_if_empty:
        return ()
    return tuple(sorted(set(case.undrawn_if_empty).difference(find_label_values(label))))


def compute_pixel_digest(image: Image) -> str:
    """Hash the pixels of an image, independently of its file's name, format and axis order.

    Args:
        image: the image.

    Returns:
        `DIGEST_LENGTH` hexadecimal digits.
    """
    grid = Grid.from_image(image)
    return compute_array_digest(resample(image.array, grid, grid.reorient_to_ras()))


def compute_array_digest(array: np.ndarray) -> str:
    """Hash the shape and bytes of an array.

    Args:
        array: an array in any memory order.

    Returns:
        The first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 digest.
    """
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:DIGEST_LENGTH]
