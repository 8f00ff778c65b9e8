"""The JPEG images that reports show of a case."""

import itertools

import numpy as np

from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.label_layers import pack_layers
from sigmadice.measures.overlap import compute_dice
from sigmadice.report.preview import render_passes, render_preview
from sigmadice.sampling.packed_masks import compute_enclosing_box
from sigmadice.sampling.prediction import Prediction

PASS_STRIP_DRAW_COUNT = 5


def render_case_preview(prediction: Prediction) -> bytes:
    """Render a case's first channel with its mask, its entropy and any label.

    Args:
        prediction: the case.

    Returns:
        A JPEG.
    """
    scan = prediction.scan
    decoder = prediction.accumulator.decoder
    shape = scan.image.shape
    dtype = np.min_scalar_type(len(decoder.classes))
    class_masks = (
        output_class.extract_from_masks(prediction.delivered_mask[None])[0] for output_class in decoder.classes
    )
    mask_layers = np.stack(pack_layers(class_masks, dtype))
    label_layers = None
    if scan.label is not None:
        class_labels = (output_class.extract_from_label(scan.label, len(shape)) for output_class in decoder.classes)
        label_layers = np.stack(pack_layers(class_labels, dtype))
    entropy = resample(prediction.entropy, prediction.grid, Grid.from_image(scan.image))
    return render_preview(scan.image.array[0], mask_layers, entropy, label_layers, scan.image.affine)


def render_pass_strip(prediction: Prediction) -> bytes | None:
    """Render the first class's deterministic mask beside its first few draws.

    Args:
        prediction: the case. Of a volume, the slice with the largest label area is shown.

    Returns:
        A JPEG, or None if the case has no label of that class or no deterministic mask.
    """
    scan = prediction.scan
    output_class = prediction.accumulator.decoder.classes[0]
    scan_label = scan.get_drawn_label(output_class.label_values)
    if scan_label is None or prediction.deterministic_mask is None:
        return None
    packed_masks = prediction.accumulator.masks[0]
    label = output_class.extract_from_label(scan_label, len(scan.image.shape))
    box = compute_enclosing_box(packed_masks.boxes, prediction.grid.shape)
    draws = itertools.islice(itertools.chain.from_iterable(packed_masks.unpack_groups(box)), PASS_STRIP_DRAW_COUNT)
    masks = [output_class.extract_from_masks(prediction.deterministic_mask[None])[0]]
    masks += [resample(draw, prediction.grid.crop(box), Grid.from_image(scan.image)) for draw in draws]
    titles = ["randomness off", *(f"pass {number}" for number in range(1, len(masks)))]
    captions = [f"{title}: Dice {compute_dice(mask, label):.2f}" for title, mask in zip(titles, masks, strict=True)]
    image = scan.image.array[0]
    if label.ndim == 3:
        slice_index = int(label.sum(axis=(0, 1)).argmax())
        image = image[..., slice_index]
        label = label[..., slice_index]
        masks = [mask[..., slice_index] for mask in masks]
    return render_passes(image, masks, captions, label)
