"""The fingerprint of a pipeline: the settings, other than the sampler, that determine its masks.

A fingerprint maps dotted names, such as `preprocessing.Spacingd.spacing_transform.pixdim`, to short texts. It is read
from live objects, so it does not depend on whether a config, an override or Python code created them.
"""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from monai import transforms
from monai.data import ZipDataset, list_data_collate
from monai.engines import SupervisedEvaluator
from monai.engines.utils import IterationEvents
from torch.utils.data import Dataset, default_collate

from sigmadice.runs.code_analysis import ITEM_METHODS, find_reachable_code, find_used_names, is_library_code
from sigmadice.runs.ignite_internals import list_event_handlers
from sigmadice.runs.introspection import (
    PATH_ATTRIBUTE,
    Entries,
    describe_instance,
    describe_network,
    describe_object,
    get_attributes,
)
from sigmadice.runs.value_formatting import compute_digest, format_value, is_path
from sigmadice.sampling.checkpoints import compute_weights_digest
from sigmadice.sampling.decoder import OutputDecoder

LABEL_KEY = re.compile(r"(label|seg|segmentation|gt|ground_truth)s?(_.*)?|.*_meta_dict")
WRITER_NAME = re.compile(r"(?i:save|writ|export|dump)|^Print[A-Z]|Logg(er|ing)|DataStats")
CONTAINER_CONVERSION = re.compile(r"(EnsureType|To(Tensor|Numpy|Device|MetaTensor)|FromMetaTensor|Identity)d?")
LOSSLESS_DTYPES = {"None", "float32", "float64"}
DEFAULT_COLLATE_FUNCTIONS = (None, default_collate, list_data_collate)
# A numeric sequence up to this length, such as a window or a spacing, is a setting even if as many cases are listed.
MAX_SETTING_LENGTH = 4


def compute_fingerprint(
    engine: SupervisedEvaluator, postprocessing: Callable | None, decoder: OutputDecoder, deliver: str
) -> dict[str, str]:
    """Compute the fingerprint of a running evaluator, after its weights are loaded.

    Args:
        engine: the evaluator, whose `data_loader` may be wrapped in a `HostLoader`.
        postprocessing: the transform that was given to the handler.
        decoder: the decoder of the network's output.
        deliver: "host" or "mean".

    Returns:
        A JSON object without paths or identifiers. Compare two with `review.matching.find_differences`.
    """
    data_sources = _list_data_sources(engine.data_loader)
    preprocessing = [source.transform for source in data_sources if callable(getattr(source, "transform", None))]
    other_postprocessing = [step for step in _find_postprocessing(engine) if step is not postprocessing]
    return {
        "weights": compute_weights_digest([engine.network]),
        "deliver": deliver,
        "activation": str(decoder.activation),
        "threshold": str(format_value(decoder.threshold)),
        **{
            f"class_name.channel_{output_class.channel}": compute_digest(output_class.name)
            for output_class in decoder.classes
        },
        **dict(describe_network("network", engine.network)),
        **dict(describe_transforms("preprocessing", preprocessing)),
        **dict(_describe_data_sources(data_sources)),
        **dict(describe_object("prepare_batch", engine.prepare_batch)),
        **dict(describe_object("inferer", engine.inferer)),
        **dict(describe_transforms("postprocessing", postprocessing)),
        **dict(describe_transforms("evaluator_postprocessing", other_postprocessing)),
    }


def has_custom_item_loading(source: Any) -> bool:
    """Test whether user code defines how items are produced.

    Args:
        source: a data set or a data loader.

    Returns:
        Whether its class overrides one of `ITEM_METHODS` outside the libraries.
    """
    return bool(find_reachable_code(type(source), ITEM_METHODS))


def describe_transforms(key: str, transform: Any) -> Entries:
    """Describe the steps of a transform that change the image or the prediction.

    Args:
        key: the prefix of every yielded key. If it ends in "postprocessing", only the prediction is considered.
        transform: a callable, a `Compose`, a list of those, or None.

    Yields:
        The sequence of step names under `key`, then each step's settings.
    """
    step_names: list[str] = []
    name_counts: Counter[str] = Counter()
    entries: list[tuple[str, str]] = []
    for step in _flatten_transforms(transform):
        name = step.__name__.strip("<>") if inspect.isroutine(step) else type(step).__name__
        attributes = _select_attributes(step, is_postprocessing=key.endswith("postprocessing"))
        if attributes is None or WRITER_NAME.search(name) or hasattr(step, "output_dir"):
            continue
        if CONTAINER_CONVERSION.fullmatch(name) and _get_dtypes(step, attributes) <= LOSSLESS_DTYPES:
            continue
        step_names.append(name)
        name_counts[name] += 1
        step_key = f"{key}.{name}" if name_counts[name] == 1 else f"{key}.{name}_{name_counts[name]}"
        if isinstance(step, transforms.MapTransform | transforms.LoadImage):
            entries += describe_instance(step_key, step, attributes)
        else:
            entries += describe_object(step_key, step)
    yield key, f"[{', '.join([*step_names, *_describe_lazy_modes(transform)])}]"
    yield from entries


def _describe_lazy_modes(transform: Any) -> Iterator[str]:
    """Describe each `Compose` that fuses its resampling steps, which changes the pixels."""
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _describe_lazy_modes(step)
    elif type(transform) is transforms.Compose:
        if transform.lazy is not False:
            yield f"lazy={transform.lazy} with overrides {format_value(transform.overrides)}"
        yield from _describe_lazy_modes(transform.transforms)


def _flatten_transforms(transform: Any) -> Iterator[Any]:
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _flatten_transforms(step)
    elif type(transform) is transforms.Compose:
        yield from _flatten_transforms(transform.transforms)
    elif transform is not None:
        yield transform


def _select_attributes(step: Any, is_postprocessing: bool) -> dict[str, Any] | None:
    """Return the attributes of `step` without those for the label's keys, or None if it transforms only such keys."""
    attributes = get_attributes(step)
    if isinstance(loader := getattr(step, "_loader", step), transforms.LoadImage):
        # The default readers depend on the installed packages. One that the config names is the last.
        attributes |= get_attributes(loader) | {"readers": None if loader.auto_select else loader.readers[-1]}
    if isinstance(step, transforms.Invertd):
        del attributes["transform"]  # It is the preprocessing.
    if not isinstance(step, transforms.MapTransform):
        return attributes
    ignored_keys = [key for key in step.keys if LABEL_KEY.fullmatch(str(key)) or (is_postprocessing and key == "image")]
    indices = [index for index, key in enumerate(step.keys) if key not in ignored_keys]
    if not indices:
        return None
    for name, value in attributes.items():
        # MONAI repeats a setting for each key. A tuple of the same length in the user's class may mean anything.
        has_item_per_key = isinstance(value, tuple | list) and len(value) == len(step.keys)
        if has_item_per_key and (name == "keys" or is_library_code(type(step))):
            attributes[name] = value[indices[0]] if len(indices) == 1 else [value[index] for index in indices]
    return attributes


def _get_dtypes(step: Any, attributes: dict[str, Any]) -> set[str | None]:
    setting = attributes.get("dtype", getattr(getattr(step, "converter", None), "dtype", None))
    dtypes = setting if isinstance(setting, list) else [setting]
    return {format_value(dtype, hash_strings=False) for dtype in dtypes}


def _list_data_sources(source: Any) -> list[Any]:
    """Return a data loader and the loaders and data sets that it wraps, innermost first."""
    data = source.data[0] if isinstance(source, ZipDataset) else getattr(source, "data", None)  # The images.
    candidates = [getattr(source, "loader", None), getattr(source, "dataset", None)]
    if isinstance(data, Dataset):
        candidates.append(data)
    inner_source = next((candidate for candidate in candidates if candidate is not None), None)
    return [source] if inner_source is None else [*_list_data_sources(inner_source), source]


def _describe_data_sources(sources: Sequence[Any]) -> Entries:
    """Describe what data sets and data loaders do to an image outside their `transform`."""
    custom_sources = list(filter(has_custom_item_loading, sources))
    yield "dataset", f"[{', '.join(type(source).__name__ for source in custom_sources)}]"
    for source in custom_sources:
        yield from describe_instance(f"dataset.{type(source).__name__}", source, _select_source_settings(source))
    collate_functions = [getattr(source, "collate_fn", None) for source in sources]
    custom_functions = [function for function in collate_functions if function not in DEFAULT_COLLATE_FUNCTIONS]
    if custom_functions:
        yield from describe_object("collate_fn", custom_functions[0])
    else:
        yield "collate_fn", "default"


def _select_source_settings(source: Any) -> dict[str, Any]:
    """Return the attributes that `source` reads to produce an item, except those that depend on the listed cases."""
    item_names = set().union(*map(find_used_names, find_reachable_code(type(source), ITEM_METHODS)))
    length_names = set().union(*map(find_used_names, find_reachable_code(type(source), ["__len__"])))
    setting_names = item_names - length_names - {"data", "dataset", "loader", "transform"}
    case_count = _count_cases(source)
    settings = {}
    for name, value in get_attributes(source).items():
        if name not in setting_names or is_path(value) or PATH_ATTRIBUTE.search(name):
            continue
        is_plain_setting = format_value(value) is not None and not _has_item_per_case(value, case_count)
        if is_plain_setting or callable(value):
            settings[name] = value
    return settings


def _count_cases(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def _has_item_per_case(value: Any, case_count: int | None) -> bool:
    """Return whether `value` may list the cases. A `case_count` of None is unknown."""
    if isinstance(value, str) or not isinstance(value, Sized) or getattr(value, "ndim", 1) == 0:
        return False
    is_numeric = isinstance(value, Sequence) and all(isinstance(item, int | float) for item in value)
    if is_numeric and len(value) <= MAX_SETTING_LENGTH:
        return False
    return case_count in (None, len(value))


def _find_postprocessing(engine: SupervisedEvaluator) -> Iterator[Any]:
    """Yield an evaluator's postprocessing, which MONAI keeps only in the closure of an event handler."""
    for handler in list_event_handlers(engine, IterationEvents.MODEL_COMPLETED):
        if inspect.isfunction(handler):
            yield inspect.getclosurevars(handler).nonlocals.get("posttrans")
        else:
            yield getattr(handler, "transform", None)
