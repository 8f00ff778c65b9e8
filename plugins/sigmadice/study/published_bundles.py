"""The `bundles/` directory of a study, to which each finished model's bundle is moved under a readable name.

A bundle whose model leaves the plan moves back to its directory in `runs/`, so a later plan can reuse it.
"""

from collections.abc import Mapping
from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.io.files import compute_file_digest, read_json, write_json
from sigmadice.jobs.store import (
    WEIGHTS_PATH,
    ModelDirectory,
    get_model_directory,
    remove_directory_atomically,
    remove_output_files,
    remove_partial_files,
)

# In a published bundle: its name and its model's fingerprint.
PUBLICATION_RECORD_PATH = Path("docs", "study.json")


def publish_bundle(output_directory: Path, name: str, model_directory: ModelDirectory) -> None:
    """Move a finished model's bundle to `bundles/`.

    Args:
        output_directory: the study's directory.
        name: the bundle's name there.
        model_directory: the model, which holds the bundle.
    """
    record_path = model_directory.bundle_directory / PUBLICATION_RECORD_PATH
    remove_partial_files(record_path.parent)
    write_json(record_path, {"name": name, "fingerprint": model_directory.path.name})
    (output_directory / "bundles").mkdir(exist_ok=True)
    model_directory.bundle_directory.rename(output_directory / "bundles" / name)


def list_published_bundles(output_directory: Path) -> dict[str, str]:
    """List the bundles that this study published. A user's copy, or a retrained bundle, is not one of them.

    Args:
        output_directory: the study's directory.

    Returns:
        Each bundle's model fingerprint, by bundle name.
    """
    return {
        bundle_root.name: fingerprint
        for bundle_root in output_directory.glob("bundles/*")
        if (fingerprint := _read_published_fingerprint(output_directory, bundle_root))
    }


def find_reusable_models(output_directory: Path, planned: Mapping[str, str], published: Mapping[str, str]) -> set[str]:
    """Find the planned models that are finished and still have their bundle.

    Args:
        output_directory: the study's directory.
        planned: the fingerprint of each planned model, by bundle name.
        published: the result of `list_published_bundles`.

    Returns:
        Their bundle names.

    Raises:
        InputError: if `bundles/` holds a planned name that this study did not publish.
    """
    published_fingerprints = set(published.values())
    reusable_names = set()
    for name, fingerprint in planned.items():
        bundle_root = output_directory / "bundles" / name
        if name not in published and bundle_root.exists():
            raise InputError(f"{bundle_root}: is not as this study left it; move it elsewhere")
        model_directory = get_model_directory(output_directory, fingerprint)
        has_bundle = model_directory.bundle_directory.is_dir() or fingerprint in published_fingerprints
        if model_directory.is_finished and has_bundle:
            reusable_names.add(name)
    return reusable_names


def synchronize_published_bundles(output_directory: Path, planned: Mapping[str, str]) -> int:
    """Publish the finished models of a plan, and withdraw all others.

    Args:
        output_directory: the study's directory.
        planned: the fingerprint of each planned model, by bundle name.

    Returns:
        The number of withdrawn models that are not in the plan under any name.

    Raises:
        InputError: if `bundles/` holds a planned name that this study did not publish.
    """
    published = list_published_bundles(output_directory)
    reusable_names = find_reusable_models(output_directory, planned, published)
    outdated = {name: fingerprint for name, fingerprint in published.items() if planned.get(name) != fingerprint}
    if outdated:
        remove_output_files(output_directory)
    for name, fingerprint in outdated.items():
        model_directory = get_model_directory(output_directory, fingerprint)
        (output_directory / "bundles" / name).rename(model_directory.bundle_directory)
    for name, fingerprint in planned.items():
        model_directory = get_model_directory(output_directory, fingerprint)
        holds_bundle = model_directory.bundle_directory.is_dir()
        if name in reusable_names and holds_bundle:
            publish_bundle(output_directory, name, model_directory)
        elif name not in reusable_names and model_directory.training_directory.is_dir() and not holds_bundle:
            remove_directory_atomically(model_directory.path)  # The user deleted the bundle, so it is trained again.
    return len(set(outdated.values()) - set(planned.values()))


def _read_published_fingerprint(output_directory: Path, bundle_root: Path) -> str | None:
    record_path = bundle_root / PUBLICATION_RECORD_PATH
    weights_path = bundle_root / WEIGHTS_PATH
    if bundle_root.is_symlink() or not record_path.is_file() or not weights_path.is_file():
        return None
    record = read_json(record_path)
    model_directory = get_model_directory(output_directory, record["fingerprint"])
    is_published = (
        record["name"] == bundle_root.name
        and model_directory.is_finished
        and not model_directory.bundle_directory.exists()
        and model_directory.evaluation_record["weights"] == compute_file_digest(weights_path)
    )
    return record["fingerprint"] if is_published else None
