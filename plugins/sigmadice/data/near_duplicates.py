"""Finding synthetic images that are near copies of patient images."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from sigmadice.data.cases import Case
from sigmadice.data.label_layers import flatten_layers
from sigmadice.data.loading import load_image
from sigmadice.data.samples import Sample
from sigmadice.data.scans import Scan, load_scan
from sigmadice.data.similarity import (
    Band,
    align_textures,
    compare_textures,
    compute_descriptors,
    create_thumbnail,
    extract_features,
)
from sigmadice.errors import MAX_LISTED_PROBLEMS, InputError
from sigmadice.io.tables import write_table

_FILENAME = "near_duplicates.csv"
_COLUMNS = ("synthetic_case", "patient_case", "similarity", "synthetic_file", "patient_file")
# The fine band has the most independent pixels, and the coarse band tolerates more added noise.
_FINE_BAND = Band(smoothing_sigma=0.6, high_pass_sigma=1.0, window_sigma=1.5, max_frequency=0.4)
_COARSE_BAND = Band(smoothing_sigma=1.0, high_pass_sigma=2.5, window_sigma=2.5, max_frequency=0.28)
# Smaller grids hold too little texture to tell a copy from a coincidence.
_MIN_GRID_SIZE = 10
_MIN_COARSE_GRID_SIZE = 24
# Each synthetic image is aligned with this many of the nearest descriptors, each of a patient image in one orientation.
_CANDIDATE_COUNT = 8
_QUERY_BATCH_SIZE = 32
# The best alignment of unrelated textures has a z-score of about 4, and similar anatomy has reached 8.
_MIN_Z_SCORE = 8.5
# However significant, a lower similarity can be due to anatomy or to a shared marker. By the number of axes.
_MIN_SIMILARITIES = {2: 0.3, 3: 0.55}
# A copy resembles one patient image, whereas anatomy or a phantom's outline resembles several. So a match is confirmed
# against this many neighbours: its z-score must exceed their maximum and their median by these factors.
_NEIGHBOUR_COUNT = 11
_MIN_RATIO_TO_MAXIMUM = 1.8
_MIN_RATIO_TO_MEDIAN = 2.2
# The maximum is capped, by the number of axes, because a neighbour can be a repeat of the original or its next slice.
_MAX_NEIGHBOUR_Z_SCORES = {2: 9.0, 3: 20.0}
_NEIGHBOUR_ORIENTATION_PAIR_COUNT = 4
_MAX_SIMILARITY = 0.9999

_is_search_skipped = ContextVar("is_search_skipped", default=False)


@dataclass(frozen=True)
class Thumbnail:
    """A downsampled image, or a downsampled window of it.

    Attributes:
        case: the case name.
        path: the image's first file.
        pixels: from `create_thumbnail`.
    """

    case: str
    path: Path
    pixels: np.ndarray


@dataclass(frozen=True)
class NearDuplicate:
    """A synthetic image and the patient image that it copies: a row of near_duplicates.csv.

    Attributes:
        synthetic_case: the name of the copy.
        patient_case: the name of the original.
        similarity: the absolute correlation of their textures, from 0 to 1.
        synthetic_file: the first file of the copy.
        patient_file: the first file of the original.
    """

    synthetic_case: str
    patient_case: str
    similarity: float
    synthetic_file: Path
    patient_file: Path


@dataclass(frozen=True)
class _ReferenceIndex:
    """The patient thumbnails in one frequency band.

    Attributes:
        textures: (reference, x, y[, z]), as float16.
        descriptors: (reference, frequency), at unit norm.
        file_ids: a number for each reference, which the windows of one image share.
    """

    textures: np.ndarray
    descriptors: np.ndarray
    file_ids: np.ndarray


class NearDuplicateError(InputError):
    """Synthetic images copy patient images.

    Args:
        pairs: all copies. The attribute `pairs` keeps them, and the message lists the first few.
        cases: the searched cases of both sides, kept as the attribute `cases`.
    """

    def __init__(self, pairs: Sequence[NearDuplicate], cases: Sequence[Case] = ()) -> None:
        lines = [
            f"{pair.synthetic_file}: is the patient image {pair.patient_file}, or a near copy "
            f"(similarity {pair.similarity:.2f})"
            for pair in pairs[:MAX_LISTED_PROBLEMS]
        ]
        summary = f"Synthetic images that copy a patient image: {len(pairs):,}. They leak test patients into training."
        super().__init__("\n".join([*lines, f"{summary} Remove or exclude them."]))
        self.pairs = pairs
        self.cases = cases


def _find_copies(references: Sequence[Thumbnail], queries: Sequence[Thumbnail]) -> list[NearDuplicate]:
    """Find the `queries` that resemble one of `references` far more than the others. All have equally many axes."""
    size = round(min(_compute_median_side(references), _compute_median_side(queries)))
    bands = [_FINE_BAND] if size >= _MIN_GRID_SIZE else []
    if size >= _MIN_COARSE_GRID_SIZE and queries[0].pixels.ndim == 2:
        bands.append(_COARSE_BAND)
    pairs = []
    for band in bands:
        unmatched_queries = []
        for query, match in zip(queries, _search_band(references, queries, size, band), strict=True):
            if match:
                original, similarity = match
                pairs.append(NearDuplicate(query.case, original.case, similarity, query.path, original.path))
            else:
                unmatched_queries.append(query)
        queries = unmatched_queries
    return pairs


def _compute_median_side(thumbnails: Sequence[Thumbnail]) -> float:
    return float(np.median([thumbnail.pixels.size ** (1 / thumbnail.pixels.ndim) for thumbnail in thumbnails]))


def _search_band(
    references: Sequence[Thumbnail], queries: Sequence[Thumbnail], size: int, band: Band
) -> Iterator[tuple[Thumbnail, float] | None]:
    """Yield each query's original and their similarity, or None, with thumbnails resized to `size` pixels a side."""
    index = _index_references(references, size, band)
    for batch in itertools.batched(queries, _QUERY_BATCH_SIZE):
        textures, details = zip(*(extract_features(query.pixels, size, band) for query in batch), strict=True)
        scores = np.tensordot([compute_descriptors(detail) for detail in details], index.descriptors, (2, 1))
        for texture, query_scores in zip(textures, scores, strict=True):
            match = _find_original(texture, index, query_scores)
            yield None if match is None else (references[match[0]], match[1])


def _index_references(references: Sequence[Thumbnail], size: int, band: Band) -> _ReferenceIndex:
    textures = []
    rows = []
    for reference in references:
        texture, detail = extract_features(reference.pixels, size, band)
        textures.append(texture.astype(np.float16))
        rows.append(compute_descriptors(detail)[0].copy())
    descriptors = np.stack(rows)
    # What all references share says nothing about which one was copied. The divisor keeps a lone reference non-zero.
    descriptors -= descriptors.sum(0) / (len(descriptors) + 1)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-10
    _, file_ids = np.unique([str(reference.path) for reference in references], return_inverse=True)
    return _ReferenceIndex(np.stack(textures), descriptors, file_ids)


def _find_original(texture: np.ndarray, index: _ReferenceIndex, scores: np.ndarray) -> tuple[int, float] | None:
    """Test whether `texture` copies one of the references.

    Args:
        texture: the query.
        index: the references.
        scores: (orientation pair, reference) products of their descriptors.

    Returns:
        The index of the original and the similarity, or None.
    """
    orientation_pairs, candidates = np.unravel_index(_find_largest(scores.ravel(), _CANDIDATE_COUNT), scores.shape)
    alignment = align_textures(texture, index.textures, candidates, orientation_pairs)
    similarity, pixel_count = compare_textures(texture, index.textures, alignment)
    z_score = _compute_z_score(similarity, pixel_count)
    if z_score < _MIN_Z_SCORE or similarity < _MIN_SIMILARITIES[texture.ndim]:
        return None
    neighbour_z_scores = _score_neighbours(texture, index, scores, alignment.reference_index) or [0.0]
    threshold = max(
        _MIN_RATIO_TO_MAXIMUM * min(max(neighbour_z_scores), _MAX_NEIGHBOUR_Z_SCORES[texture.ndim]),
        _MIN_RATIO_TO_MEDIAN * statistics.median_low(neighbour_z_scores),
    )
    return (alignment.reference_index, similarity) if z_score >= threshold else None


def _find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest values, in no order; all indices if there are fewer."""
    return np.argpartition(values, -count)[-count:] if count < len(values) else np.arange(len(values))


def _compute_z_score(similarity: float, pixel_count: float) -> float:
    """Return Fisher's z of the correlation `similarity`, in standard errors for `pixel_count` independent pixels."""
    return float(np.arctanh(min(similarity, _MAX_SIMILARITY)) * pixel_count**0.5)


def _score_neighbours(texture: np.ndarray, index: _ReferenceIndex, scores: np.ndarray, original: int) -> list[float]:
    """Return the z-scores of `texture` with the references of the highest `scores`, outside the file of `original`."""
    others = np.flatnonzero(index.file_ids != index.file_ids[original])
    z_scores = []
    for neighbour in others[_find_largest(scores.max(0)[others], _NEIGHBOUR_COUNT)]:
        pairs = _find_largest(scores[:, neighbour], _NEIGHBOUR_ORIENTATION_PAIR_COUNT)
        alignment = align_textures(texture, index.textures, np.full_like(pairs, neighbour), pairs)
        z_scores.append(_compute_z_score(*compare_textures(texture, index.textures, alignment)))
    return z_scores


def match_thumbnails(patient: Sequence[Thumbnail], synthetic: Sequence[Thumbnail]) -> list[NearDuplicate]:
    """Find the synthetic thumbnails that copy a patient thumbnail.

    Args:
        patient: the possible originals.
        synthetic: the possible copies.

    Returns:
        The best match of each copy, by descending similarity.
    """
    pairs = []
    for axis_count in (2, 3):
        references = [thumbnail for thumbnail in patient if thumbnail.pixels.ndim == axis_count]
        queries = [thumbnail for thumbnail in synthetic if thumbnail.pixels.ndim == axis_count]
        if references and queries:
            pairs += _find_copies(references, queries)
    return _keep_best_matches(pairs)


def _keep_best_matches(pairs: Sequence[NearDuplicate]) -> list[NearDuplicate]:
    best_pairs: dict[tuple[Path, str], NearDuplicate] = {}
    for pair in sorted(pairs, key=lambda pair: -pair.similarity):
        best_pairs.setdefault((pair.synthetic_file, pair.synthetic_case), pair)
    return list(best_pairs.values())


def find_near_duplicates(patient: Sequence[Sample], synthetic: Sequence[Sample]) -> list[NearDuplicate]:
    """Find the synthetic cases that copy a patient image or, under `crop`, the window around one of its lesions.

    Args:
        patient: the possible originals.
        synthetic: the possible copies.

    Returns:
        The best match of each copy, by descending similarity.
    """
    patient_images, patient_windows = _read_thumbnails(patient)
    synthetic_images, synthetic_windows = _read_thumbnails(synthetic)
    return _keep_best_matches(
        match_thumbnails(patient_images, synthetic_images) + match_thumbnails(patient_windows, synthetic_windows)
    )


def _read_thumbnails(samples: Sequence[Sample]) -> tuple[list[Thumbnail], list[Thumbnail]]:
    """Return thumbnails of the whole images and, under `crop`, of windows that are centred on the lesions."""
    images = []
    windows = []
    for (name, source), case_samples in itertools.groupby(
        samples, lambda sample: (sample.case.name, sample.case.image)
    ):
        image = load_image(source)
        images.append(Thumbnail(name, source.paths[0], create_thumbnail(image.array)))
        for sample in case_samples:
            if sample.crop and (centre := _find_lesion_centre(sample)):
                starts = [coordinate - sample.crop // 2 for coordinate in centre]
                scan = Scan(name, sample.patient, sample.digest, full_image=image, image=image)
                window = scan.crop(tuple(slice(start, start + sample.crop) for start in starts))
                windows.append(Thumbnail(name, source.paths[0], create_thumbnail(window.image.array)))
    return images, windows


def _find_lesion_centre(sample: Sample) -> list[int]:
    """Return the voxel at the centre of the sample's lesion, or [] if it has none."""
    if sample.case.location:
        return [round(coordinate) for coordinate in sample.case.location]
    if sample.lesion:
        boxes = [sample.lesion]
    else:
        label = load_scan(sample.case).label
        assert label is not None
        # The whole foreground is one object, so there is at most one box.
        boxes = ndimage.find_objects(np.minimum(flatten_layers(label, len(sample.shape)), 1))
    return [(extent.start + extent.stop) // 2 for box in boxes for extent in box]


@contextmanager
def skip_near_duplicate_search() -> Iterator[None]:
    """Make `check_near_duplicates` do nothing, for a training on data that its study has already searched."""
    token = _is_search_skipped.set(True)
    try:
        yield
    finally:
        _is_search_skipped.reset(token)


def check_near_duplicates(patient: Sequence[Sample], synthetic: Sequence[Sample]) -> None:
    """Refuse synthetic images that copy patient images.

    Args:
        patient: the possible originals.
        synthetic: the possible copies.

    Raises:
        NearDuplicateError: if there is at least one copy.
    """
    if synthetic and not _is_search_skipped.get() and (pairs := find_near_duplicates(patient, synthetic)):
        raise NearDuplicateError(pairs, [sample.case for sample in (*patient, *synthetic)])


def write_near_duplicates(output_directory: Path, pairs: Sequence[NearDuplicate]) -> Path:
    """Write `near_duplicates.csv`.

    Args:
        output_directory: the directory of the file.
        pairs: one row each. Without any, the file has only its header.

    Returns:
        The path of the file.
    """
    table = pd.DataFrame(map(astuple, pairs), columns=_COLUMNS).astype({"synthetic_file": str, "patient_file": str})
    write_table(output_directory / _FILENAME, table.round({"similarity": 3}))
    return output_directory / _FILENAME
