"""Training batches: patches that are sampled around the foreground, and augmented a batch at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sigmadice.bundle.augmentation import augment_batch
from sigmadice.bundle.mirroring import choose_mirror_axes
from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.bundle.sample_cache import PreprocessedSample
from sigmadice.bundle.sample_order import create_sample_order
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.label_layers import flatten_layers
from sigmadice.data.samples import Sample
from sigmadice.data.splits import TrainingMix
from sigmadice.errors import InputError
from sigmadice.networks.losses import UNDRAWN, get_class_masks

__all__ = ["Batches"]

VALIDATION_VOXEL_COUNT = 2**19
MIN_VALIDATION_PATCH_COUNT = 2
MIN_UNAUGMENTED_PATCH_COUNT = 256
MAX_UNAUGMENTED_PATCH_COUNT = 2048
# The chosen foreground voxel lies in the central part of the patch. Both are fractions of the patch size.
ANCHOR_MARGIN = 0.1
ANCHOR_RANGE = 0.8


class Batches:
    """Batches of `{"image": (batch, channel, *patch), "label": (batch, 1 or rater, *patch)}`.

    If a structure is undrawn in a sample, or overlaps another, every label is instead masks as from `get_class_masks`,
    (batch, 1 or rater, class, *patch).

    A batch depends only on the seed, the rank and its step. `create_sample_order` selects its samples.

    Args:
        data: the training data. The mirrored axes are added to its `training_metadata`.
        steps: the number of batches.
        seed: seeds the order, the patches and the augmentation, together with the process's rank.
        foreground: the fraction of patches that are placed on a labelled voxel.
        mirror: true mirrors all axes, false none, and None those of `choose_mirror_axes`.
        raters: whether a label has a channel for each rater. A case with fewer raters repeats its own.
        device: where the batches are augmented and returned.
        object_slices: whether every patch is on a labelled voxel, in a slice drawn uniformly from those with one.

    Attributes:
        start_step: the number of batches that iteration skips, to resume a training.

    Raises:
        InputError: if `object_slices` is true and every label is empty.
    """

    def __init__(
        self,
        data: TrainingData,
        steps: int,
        seed: int,
        foreground: float = 0.67,
        mirror: bool | None = None,
        raters: bool = False,
        device: torch.device | str = "cpu",
        object_slices: bool = False,
    ) -> None:
        self.data = data
        self.plan = data.plan
        self.steps = steps
        self.seed = seed
        self.foreground = 1 if object_slices else foreground
        self.device = device
        self.object_slices = object_slices
        self.start_step = 0
        self.mix = TrainingMix(
            patient=tuple(sample for sample in data.mix.patient if sample.classes or not object_slices),
            synthetic=tuple(sample for sample in data.mix.synthetic if sample.classes or not object_slices),
        )
        self.samples = self.mix.patient + self.mix.synthetic
        if not self.samples:
            raise InputError("no training image has a label with foreground")
        axes = choose_mirror_axes(data) if mirror is None else range(self.plan.image_dims if mirror else 0)
        self.mirror_axes = [axis for axis in axes if axis < self.plan.spatial_dims]
        data.training_metadata["mirror_axes"] = self.mirror_axes
        self.rater_count = max(len(sample.case.raters) for sample in data.samples) if raters else 0
        self.has_class_masks = any(
            sample.undrawn_classes or sample.layer_count > 1 for sample in (*data.samples, *data.parts.validation)
        )

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rank, _ = get_rank_and_world_size()
        shape = (self.steps, self.plan.batch_size)
        order = create_sample_order(self.data.parts.train, self.mix, self.data.strategy, shape, (self.seed, rank))
        for step in range(self.start_step, self.steps):
            patch_rng, augmentation_rng = np.random.default_rng([self.seed, rank, step + 1]).spawn(2)
            samples = [self.samples[index] for index in order[step]]
            image, label = self._sample_patches(samples, self.foreground, self.rater_count, patch_rng)
            image, label = augment_batch(image, label, self.plan, self.mirror_axes, augmentation_rng)
            yield {"image": image, "label": self._encode_label(label, samples)}

    def create_validation_batch(self) -> dict[str, torch.Tensor] | None:
        """Create the validation batch, which is the same for every seed and mix.

        Returns:
            `create_lesion_batch` of the validation samples.
        """
        patch_count = max(VALIDATION_VOXEL_COUNT // math.prod(self.plan.patch_size), MIN_VALIDATION_PATCH_COUNT)
        return self.create_lesion_batch(self.data.parts.validation, patch_count)

    def create_lesion_batch(self, samples: Sequence[Sample], max_count: int) -> dict[str, torch.Tensor] | None:
        """Create a fixed batch of foreground patches, without augmentation.

        Args:
            samples: the candidates. Each with a non-empty label gives at most one patch.
            max_count: the maximum batch size.

        Returns:
            The batch, or None if every label is empty.
        """
        rng = np.random.default_rng(0)
        positives = [sample for sample in samples if sample.classes]
        selected = [positives[index] for index in rng.permutation(len(positives))[:max_count]]
        if not selected:
            return None
        image, label = self._sample_patches(selected, 1, 0, rng)
        return {"image": image, "label": self._encode_label(label, selected)}

    def iterate_unaugmented_batches(self) -> Iterator[torch.Tensor]:
        """Iterate over training patches without augmentation, in sample order, so that a patient's are adjacent.

        Yields:
            Images of (batch, channel, *patch).
        """
        rng = np.random.default_rng(0)
        batch_size = self.plan.batch_size
        patch_count = int(np.clip(len(self.samples), MIN_UNAUGMENTED_PATCH_COUNT, MAX_UNAUGMENTED_PATCH_COUNT))
        selected = [self.samples[index * len(self.samples) // patch_count] for index in range(patch_count)]
        for start in range(0, patch_count, batch_size):
            image, _ = self._sample_patches(selected[start : start + batch_size], self.foreground, 0, rng)
            yield image

    def _encode_label(self, label: torch.Tensor, samples: Sequence[Sample]) -> torch.Tensor:
        """Convert the class numbers from `_sample_patches` to the form that a batch has."""
        if not self.has_class_masks:
            return label
        masks = get_class_masks(label, len(self.plan.classes), self.plan.spatial_dims)
        if (layer_count := _get_layer_count(samples)) > 1:
            masks = masks.unflatten(1, (-1, layer_count)).amax(2)
        for sample_masks, sample in zip(masks, samples, strict=True):
            for class_index, value in enumerate(self.plan.classes.values()):
                if value in sample.undrawn_classes:
                    sample_masks[:, class_index] = UNDRAWN
        return masks

    def _sample_patches(
        self, samples: Sequence[Sample], foreground: float, rater_count: int, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a zero-padded patch of each sample: the images, and labels of (batch, rater x layer, *patch)."""
        patch_size = self.plan.patch_size
        # A 2D patch of a volume is one slice thick.
        box_size = patch_size if len(patch_size) == self.plan.image_dims else (*patch_size, 1)
        images = np.zeros((len(samples), self.plan.in_channels, *box_size), np.float32)
        labels = np.zeros((len(samples), rater_count or 1, _get_layer_count(samples), *box_size), np.float32)
        for image, label, sample in zip(images, labels, samples, strict=True):
            preprocessed = self.data.sample_cache[sample]
            voxels = _sample_slice_voxels(preprocessed, rng) if self.object_slices else preprocessed.voxels
            anchor = None
            # Each sample uses equally many numbers, so that the next one's do not depend on it.
            foreground_draw, class_draw, voxel_draw = rng.random(3)
            if foreground_draw < foreground and len(voxels):
                anchor = voxels[int(class_draw * len(voxels)), int(voxel_draw * voxels.shape[1])]
            source, target = _sample_box(preprocessed.image.shape[1:], box_size, anchor, rng)
            has_raters = rater_count and sample.case.raters
            channels = np.resize(np.arange(1, len(preprocessed.labels)), rater_count) if has_raters else [0]
            image[:, *target] = preprocessed.image[:, *source]
            layers = preprocessed.labels.reshape(len(preprocessed.labels), -1, *preprocessed.image.shape[1:])
            label[:, : layers.shape[1], *target] = layers[:, :, *source][channels]
        image_batch = torch.from_numpy(images).view(*images.shape[:2], *patch_size)
        label_batch = torch.from_numpy(labels).view(len(samples), -1, *patch_size)
        return image_batch.to(self.device), label_batch.to(self.device)


def _get_layer_count(samples: Sequence[Sample]) -> int:
    return max(sample.layer_count for sample in samples)


def _sample_slice_voxels(sample: PreprocessedSample, rng: np.random.Generator) -> np.ndarray:
    """The labelled voxels of one random slice, as (1, voxel, axis). For a planar image, `sample.voxels`."""
    label = flatten_layers(sample.labels[0], sample.image.ndim - 1)
    if label.ndim < 3 or not len(sample.voxels):
        return sample.voxels
    slice_index = rng.choice(np.flatnonzero(label.any(axis=(0, 1))))
    return np.insert(np.argwhere(label[..., slice_index]), 2, slice_index, axis=1)[None]


def _sample_box(
    image_shape: Sequence[int], box_size: Sequence[int], anchor: np.ndarray | None, rng: np.random.Generator
) -> tuple[list[slice], list[slice]]:
    """Place a box around the voxel `anchor`, or anywhere if that is None.

    Returns:
        The slices in the image, and the slices in the box. An image that is smaller than the box is centred in it.
    """
    source = []
    target = []
    for axis, fraction in enumerate(rng.random(len(box_size))):
        length = min(box_size[axis], image_shape[axis])
        max_start = image_shape[axis] - length
        if anchor is None:
            start = int(fraction * (max_start + 1))
        else:
            start = int(anchor[axis]) - int((ANCHOR_MARGIN + ANCHOR_RANGE * fraction) * box_size[axis])
        start = min(max(start, 0), max_start)
        padding = (box_size[axis] - length) // 2
        source.append(slice(start, start + length))
        target.append(slice(padding, padding + length))
    return source, target
