"""Digests of all that determines a model, by which a rerun recognises finished jobs."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sigmadice import __version__
from sigmadice.data.samples import DataSetIndex
from sigmadice.io.files import compute_file_digest, compute_text_digest

# The libraries whose version can change a model's weights or scores.
NUMERICAL_LIBRARIES = ("torch", "monai", "pytorch-ignite", "numpy", "scipy")
FINGERPRINT_LENGTH = 20


def get_library_versions() -> dict[str, str]:
    """Return the versions that can change a result.

    Returns:
        The version of sigmadice and of each of `NUMERICAL_LIBRARIES`, by distribution name.
    """
    return {"sigmadice": __version__, **{name: version(name) for name in NUMERICAL_LIBRARIES}}


def compute_job_fingerprint(content: Any) -> str:
    """Hash a value, whatever the order of its dictionaries' keys.

    Args:
        content: a value that JSON can hold.

    Returns:
        `FINGERPRINT_LENGTH` hexadecimal digits.
    """
    return compute_text_digest(json.dumps(content, sort_keys=True), FINGERPRINT_LENGTH)


def compute_template_fingerprint(bundle_root: Path) -> str:
    """Hash the library versions and each file that can change what a bundle computes.

    Args:
        bundle_root: an untrained bundle. Its documentation and licence are ignored.

    Returns:
        `FINGERPRINT_LENGTH` hexadecimal digits.
    """
    paths = {path.relative_to(bundle_root).as_posix(): path for path in bundle_root.rglob("*") if path.is_file()}
    file_digests = {
        name: compute_file_digest(path) for name, path in paths.items() if not name.startswith(("docs/", "LICENSE"))
    }
    return compute_job_fingerprint([get_library_versions(), file_digests])


def compute_training_digest(dataset_index: DataSetIndex) -> str:
    """Hash what a model can learn from a data set.

    Args:
        dataset_index: the data set.

    Returns:
        The index's digest without the subgroup columns, which training does not read.
    """
    samples = tuple(replace(sample, case=replace(sample.case, subgroups={})) for sample in dataset_index.samples)
    return replace(dataset_index, samples=samples).digest
