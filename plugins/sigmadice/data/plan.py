"""The plan: the preprocessing and network size that a bundle derives from its training data."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from sigmadice.data.capacity import Budget, get_budget
from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid, apply_antialiasing, resample
from sigmadice.data.mammography import find_breast
from sigmadice.data.network_levels import Strides, constrain_strides, derive_features, round_patch_shape
from sigmadice.data.samples import Sample
from sigmadice.errors import InputError
from sigmadice.io.limits import MAX_VOXEL_COUNT

__all__ = ["Plan"]

# A CT channel is clipped to (low, high), and standardised with (mean, standard deviation).
Window = tuple[float, float, float, float]

_MIN_FEATURE_MAP_SIZE = {2: 4, 3: 8}  # by spatial_dims
_MAX_STRIDE_COUNT = 6
_BATCH_SIZE_RANGE = (2, 32)
_DEFAULT_THRESHOLD = 0.5
# A relative difference from the plan's spacing below which resampling would only blur.
_SPACING_TOLERANCE = 0.02
# An axis has thick slices if its spacing exceeds the finest axis's by this factor.
_ANISOTROPY_THRESHOLD = 3


class Plan(BaseModel):
    """How a bundle preprocesses an image, and the size of its network. It is stored in the bundle's metadata.

    Attributes:
        image_dims: the number of spatial axes of an image.
        spatial_dims: that of the network: 2 with `image_dims` 3 for a network that takes the slices of volumes.
        in_channels: the number of image channels.
        classes: the label value of each class by name, in the order of the output channels.
        activation: the function from logits to probabilities.
        threshold: the probability above which a sigmoid channel is foreground; None for softmax.
        spacing: the network's voxel spacing in mm, or None if the files give none.
        window: the CT window of every channel. A channel without one is z-scored in each image.
        patch_size: the training patch, in voxels.
        batch_size: patches per training step.
        features: the network's channel count at each level.
        strides: the stride along each axis, for each level after the first.
        crop: the side of the window around each lesion in voxels, or None for whole images.
        find_breast: whether mammograms are cropped to the breast and oriented to one side.
        channel_windows: a window per channel, which new plans with several channels have in place of `window`.
        largest_component_classes: the label values of the classes whose masks keep only their largest component.
    """

    model_config = ConfigDict(frozen=True)

    image_dims: int
    spatial_dims: int
    in_channels: int
    classes: dict[str, int]
    activation: Literal["sigmoid", "softmax"]
    threshold: float | None
    spacing: tuple[float, ...] | None
    window: Window | None
    patch_size: tuple[int, ...]
    batch_size: int
    features: tuple[int, ...]
    strides: Strides
    crop: int | None
    find_breast: bool
    channel_windows: tuple[Window | None, ...] | None = None
    largest_component_classes: tuple[int, ...] = ()

    @property
    def windows(self) -> tuple[Window | None, ...]:
        """The window of each input channel, or None for a channel that is z-scored."""
        return self.channel_windows or (self.window,) * self.in_channels

    @property
    def out_channels(self) -> int:
        """The number of output channels: one per class and, under softmax, one for the background."""
        return len(self.classes) + 1 if self.activation == "softmax" else len(self.classes)

    def get_output_channel(self, label_value: int) -> int:
        """Get the index of a class's output channel.

        Args:
            label_value: one of the values of `classes`.

        Returns:
            The index. Under softmax, channel 0 is the background.
        """
        return self.out_channels - len(self.classes) + list(self.classes.values()).index(label_value)

    def preprocess_image(self, image: Image) -> Image:
        """Convert an image to the network's input.

        Args:
            image: (channel, x, y[, z]), on any grid.

        Returns:
            The float32 image in RAS orientation, at the plan's spacing, and normalised.

        Raises:
            InputError: if its axis or channel count differs from the plan's, or it is too large after resampling.
        """
        if (len(image.shape), len(image.array)) != (self.image_dims, self.in_channels):
            raise InputError(
                f"is {len(image.shape)}D with {len(image.array)} channel(s), "
                f"but the bundle takes {self.image_dims}D with {self.in_channels}"
            )
        if self.find_breast:
            image = find_breast(image).transform_image(image)
        input_grid = Grid.from_image(image)
        network_grid = self._compute_network_grid(image)
        array = apply_antialiasing(image.array, input_grid, network_grid)
        array = resample(array, input_grid, network_grid, linear=True)
        # Always a copy, because it is normalised in place and `resample` may return a view.
        array = np.array(array, np.float32, order="C")
        for channel, window in zip(array, self.windows, strict=True):
            if window:
                low, high, mean, standard_deviation = window
                channel.clip(low, high, out=channel)
            else:
                mean = float(channel.mean(dtype=float))
                standard_deviation = float(channel.std(dtype=float)) or 1.0
            channel -= mean
            channel /= standard_deviation
        return Image(array, network_grid.affine, image.in_mm, image.modality)

    def _compute_network_grid(self, image: Image) -> Grid:
        grid = Grid.from_image(image).reorient_to_ras()
        if self.spacing is None or not image.in_mm:
            return grid
        # A 2D network keeps a volume's slice spacing.
        spacing = np.array([*self.spacing, *grid.spacing[self.spatial_dims :]])
        spacing = np.where(np.abs(spacing / grid.spacing - 1) < _SPACING_TOLERANCE, grid.spacing, spacing)
        if np.prod(grid.shape * grid.spacing / spacing) > MAX_VOXEL_COUNT:
            raise InputError(
                f"at the bundle's spacing of {self.spacing} mm it is past the limit of {MAX_VOXEL_COUNT:,} voxels"
            )
        return grid.with_spacing(spacing)


def create_plan(
    samples: Sequence[Sample],
    classes: Mapping[str, int],
    capacity: str = "small",
    spatial_dims: int | None = None,
    spacing: Sequence[float] | None = None,
    patch_size: Sequence[int] | None = None,
    batch_size: int | None = None,
    features: Sequence[int] | None = None,
    threshold: float | None = None,
    z_score: bool = False,
    levels: int | None = None,
    network_name: str = "unet",
    pretrained_plan: Plan | None = None,
) -> Plan:
    """Derive a plan from training data. An argument that is not None overrides the derived value.

    Args:
        samples: the patient training samples.
        classes: the label value of each class by name.
        capacity: "small", "medium" or "large", which selects the budget of voxels and features.
        spatial_dims: 2 or 3; that of the images by default.
        spacing: the network's voxel spacing in mm.
        patch_size: in voxels; it is rounded up to a multiple of the total stride.
        batch_size: patches per training step.
        features: the channel count of each level.
        threshold: gives each class its own sigmoid, with this threshold. Structures that overlap always get one.
        z_score: normalise CT like any other image.
        levels: the exact number of levels, if `features` is None. Levels that the patch is too small for have
            stride 1 and the last level's features.
        network_name: the network whose constraints the levels and the patch must meet.
        pretrained_plan: the plan of a model to fine-tune. Its network, spacing and CT standardisation are kept.

    Returns:
        The plan.

    Raises:
        InputError: if `spatial_dims`, `spacing` or `patch_size` does not fit the images, or `features` or the images
            do not fit the network or `pretrained_plan`.
    """
    image_dims = len(samples[0].shape)
    if pretrained_plan:
        _check_pretrained_plan(pretrained_plan, samples[0], spatial_dims, features)
        spatial_dims = pretrained_plan.spatial_dims
    spatial_dims = spatial_dims or image_dims
    if spatial_dims > image_dims or any(len(setting) != spatial_dims for setting in (patch_size, spacing) if setting):
        raise InputError(
            f"spatial_dims is {spatial_dims}, which must fit the {image_dims}D images, patch_size and spacing"
        )
    in_mm = all(sample.in_mm for sample in samples)
    if spacing and not in_mm:
        raise InputError(f"spacing is {list(spacing)} mm, but some image files give no spacing")
    if pretrained_plan and not spacing:
        spacing = pretrained_plan.spacing
    budget = get_budget(capacity, spatial_dims, network_name)

    shapes = np.array([sample.shape[:spatial_dims] for sample in samples])
    if in_mm:
        spacings = np.array([sample.spacing[:spatial_dims] for sample in samples])
        target_spacing = np.array(spacing or _choose_spacing(spacings))
        shapes = shapes * (spacings / target_spacing)
    else:
        target_spacing = np.ones(spatial_dims)
    median_shape = np.median(shapes, axis=0)
    patch_shape = np.array(patch_size or _choose_patch_shape(median_shape, target_spacing, budget.patch_voxel_count))

    if pretrained_plan:
        features = pretrained_plan.features
        strides = pretrained_plan.strides
    elif features:
        strides = _choose_strides(patch_shape, target_spacing, stride_count=len(features) - 1)
    else:
        features, strides = _choose_levels(_choose_strides(patch_shape, target_spacing), budget, levels)
        if network_name != "unet":
            features = derive_features(network_name, features, patch_shape)
            strides = _choose_strides(patch_shape, target_spacing, stride_count=len(features) - 1)
    strides = constrain_strides(network_name, features, strides)
    patch_shape = round_patch_shape(network_name, patch_shape, strides, is_fixed=bool(patch_size))

    if not threshold:
        has_overlap = any(sample.layer_count > 1 for sample in samples)
        threshold = _DEFAULT_THRESHOLD if len(classes) == 1 or has_overlap else None
    channel_count = samples[0].channel_count
    windows = tuple(None if z_score else _compute_ct_window(samples, index) for index in range(channel_count))
    if pretrained_plan:
        windows = tuple(map(_merge_windows, windows, pretrained_plan.windows))
    # `BreastView` scales every channel to the range of the first, so it applies to one channel only.
    is_mammography = image_dims == 2 and channel_count == 1 and all(sample.modality == "MG" for sample in samples)
    return Plan(
        image_dims=image_dims,
        spatial_dims=spatial_dims,
        in_channels=channel_count,
        classes=dict(classes),
        activation="sigmoid" if threshold else "softmax",
        threshold=threshold,
        spacing=tuple(target_spacing.round(6).tolist()) if in_mm else None,
        window=windows[0] if channel_count == 1 else None,
        channel_windows=windows if channel_count > 1 and any(windows) else None,
        patch_size=tuple(patch_shape.tolist()),
        batch_size=batch_size or int(np.clip(budget.batch_voxel_count // patch_shape.prod(), *_BATCH_SIZE_RANGE)),
        features=tuple(features),
        strides=strides,
        crop=samples[0].crop,
        find_breast=is_mammography and not samples[0].crop,
    )


def _check_pretrained_plan(
    plan: Plan, sample: Sample, spatial_dims: int | None, features: Sequence[int] | None
) -> None:
    """Refuse images and settings that the network of `plan` cannot take."""
    values_by_name = {
        "the channel count": (sample.channel_count, plan.in_channels),
        "spatial_dims": (min(spatial_dims or plan.spatial_dims, len(sample.shape)), plan.spatial_dims),
        "features": (list(features or plan.features), list(plan.features)),
    }
    for name, (actual, expected) in values_by_name.items():
        if actual != expected:
            raise InputError(f"{name} is {actual}, but that of the pretrained model is {expected}")


def _merge_windows(window: Window | None, pretrained_window: Window | None) -> Window | None:
    """Keep the scale that the pretrained weights expect, and widen its range so that no new structure is clipped."""
    if not (window and pretrained_window):
        return window
    low, high, mean, standard_deviation = pretrained_window
    return min(low, window[0]), max(high, window[1]), mean, standard_deviation


def _choose_spacing(spacings: np.ndarray) -> np.ndarray:
    """Return the median of (sample, axis) `spacings`; on a thick-slice axis, the 10th percentile, to keep detail."""
    median = np.median(spacings, axis=0)
    fine_spacing = np.maximum(np.percentile(spacings, 10, axis=0), median.min())
    return np.where(median > _ANISOTROPY_THRESHOLD * median.min(), fine_spacing, median)


def _choose_patch_shape(median_shape: np.ndarray, spacing: np.ndarray, max_voxel_count: int) -> np.ndarray:
    """Shorten the axis of `median_shape` that is longest in mm, until it has at most `max_voxel_count` voxels."""
    patch_shape = np.rint(median_shape)
    min_size = 2 * _MIN_FEATURE_MAP_SIZE[len(patch_shape)]
    while patch_shape.prod() > max_voxel_count:
        extents = np.where(patch_shape > min_size, patch_shape * spacing, 0)
        patch_shape[np.argmax(extents)] -= 1
    return patch_shape


def _choose_strides(patch_shape: np.ndarray, spacing: np.ndarray, stride_count: int | None = None) -> Strides:
    """Halve each axis that is long enough and not much coarser than the others, `stride_count` times or to the end."""
    strides: list[tuple[int, ...]] = []
    shape = patch_shape
    while len(strides) < (stride_count or _MAX_STRIDE_COUNT):
        is_long = shape >= 2 * _MIN_FEATURE_MAP_SIZE[len(shape)]
        if not is_long.any():
            if strides and stride_count is None:
                break
            is_long = shape == shape.max()
        is_fine = spacing <= 2 * spacing[is_long].min()
        stride = np.where(is_long & is_fine, 2, 1)
        strides.append(tuple(stride.tolist()))
        shape = shape / stride
        spacing = spacing * stride
    return tuple(strides)


def _choose_levels(strides: Strides, budget: Budget, level_count: int | None) -> tuple[list[int], Strides]:
    """Return the features of each level, and `strides` truncated or padded to `level_count` levels."""
    features = [
        min(budget.first_feature_count * 2**level, budget.max_feature_count) for level in range(len(strides) + 1)
    ]
    if not level_count:
        return features, strides
    padding_count = max(level_count - len(features), 0)
    unit_stride = (1,) * len(strides[0])
    return (
        features[:level_count] + [features[-1]] * padding_count,
        strides[: level_count - 1] + (unit_stride,) * padding_count,
    )


def _compute_ct_window(samples: Sequence[Sample], channel_index: int) -> Window | None:
    """Return the window of a channel's labelled intensities, if it is CT in most samples and unknown in the rest."""
    modalities = [sample.channel_modalities[channel_index] for sample in samples]
    if set(modalities) - {"CT", ""}:  # The window would clip a PET or MR image among them to a constant.
        return None
    ct_fraction = modalities.count("CT") / len(modalities)
    intensities = np.concatenate([sample.intensities[channel_index] for sample in samples])
    intensities = intensities[np.isfinite(intensities)]
    if ct_fraction <= 0.5 or not intensities.size or not intensities.std():
        return None
    # The range of the structures is widened by two standard deviations, so that the tissue around them keeps contrast.
    low, high = np.percentile(intensities, [0.5, 99.5]) + np.array([-2, 2]) * intensities.std()
    return float(low), float(high), float(intensities.mean()), float(intensities.std())
