"""A wrapper of a host's data loader that reports the cases of each batch, and skips those that fail to load."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.layouts.naming import assign_case_names
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_suffix
from sigmadice.data.loading import create_image_source
from sigmadice.data.scans import Scan, load_scan
from sigmadice.errors import InputError, describe_root_cause
from sigmadice.handlers.host.input_files import IMAGE_KEY, restore_stored_orientation, transform_case
from sigmadice.handlers.host.labels import read_host_data_set
from sigmadice.runs.case_listing import CaseBatchLoader, CaseEntry, CaseListing, create_case_entry
from sigmadice.runs.fingerprint import has_custom_item_loading


class HostLoader(CaseBatchLoader):
    """Yields the batches of a host's data loader, or those that its transform makes of another data set.

    Args:
        loader: the host's data loader. Unless it is a stock `DataLoader` that batches an indexable data set, it is
            iterated as it is, and its cases are numbered.
        cases: a data set that replaces the host's own file list.
        structures: see `read_host_data_set`.
        class_names: see `read_host_data_set`.

    Raises:
        InputError: if there is no case, or `cases` would bypass a part of the host's preprocessing.
    """

    def __init__(
        self,
        loader: Iterable,
        cases: Path | None = None,
        structures: Sequence[str] = (),
        class_names: Sequence[str] = (),
    ) -> None:
        self.loader = loader
        self.listing = CaseListing()
        self._guarded_loader: DataLoader | None = None
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or not loader.batch_size
            or has_custom_item_loading(loader)
        ):
            if cases:
                raise InputError(
                    f"--cases needs a host whose dataloader reads a list of files, but its {type(loader).__name__} "
                    "produces the batches itself"
                )
            return
        dataset: Any = loader.dataset
        batch_sampler = loader.batch_sampler
        if cases:
            _check_preprocessing_is_transform(dataset)
            data_set = read_host_data_set(cases, structures, class_names)
            dataset = _CaseDataset(data_set.cases, dataset.transform)
            batch_sampler = BatchSampler(range(len(dataset)), loader.batch_size, drop_last=False)
            self.listing = CaseListing(
                [create_case_entry(case, partial(load_scan, case)) for case in data_set.cases],
                data_set.patients_known,
                data_set.class_names,
                list(data_set.notes),
                class_origin=data_set.class_origin,
            )
        else:
            self.listing = _list_host_cases(dataset)
        if not len(dataset):
            raise InputError("the bundle's file list is empty; check its dataset_dir, or give --cases")
        self._guarded_loader = DataLoader(
            _GuardedDataset(dataset),
            batch_sampler=batch_sampler,
            num_workers=loader.num_workers,
            collate_fn=partial(_collate_loaded_items, loader.collate_fn),
            worker_init_fn=loader.worker_init_fn,
            generator=loader.generator,
            multiprocessing_context=loader.multiprocessing_context or _choose_start_method(loader),
        )

    def __iter__(self) -> Iterator[Any]:
        if self._guarded_loader is None:
            case_indices = itertools.count()
            for batch in self.loader:
                images = batch[IMAGE_KEY] if isinstance(batch, Mapping) else batch[0]
                self.current_entries = [CaseEntry(str(next(case_indices))) for _ in images]
                yield batch
            return
        entries = self.listing.entries
        for batches, failures in self._guarded_loader:
            for index, cause in failures:
                self.listing.record_failure(entries[index], cause)
            for batch, indices in batches:
                self.current_entries = [entries[index] for index in indices]
                yield batch


def _check_preprocessing_is_transform(dataset: Any) -> None:
    """Refuse a data set that does more to an item than to apply its `transform`, which is all that --cases repeats."""
    wraps_dataset = isinstance(getattr(dataset, "data", None), Dataset)
    if has_custom_item_loading(dataset) or wraps_dataset or not callable(getattr(dataset, "transform", None)):
        raise InputError(
            f"--cases applies only the `transform` of the host's data set, but its {type(dataset).__name__} loads or "
            "changes images elsewhere (in __getitem__, _transform or an inner data set); move those steps into "
            "`transform`, or put the images and labels in the host's own file list"
        )


def _choose_start_method(loader: DataLoader) -> str | None:
    """MONAI cannot invert a transform that ran in a worker of a fork server, which is Linux's default."""
    return "fork" if loader.num_workers and multiprocessing.get_start_method() == "forkserver" else None


def _list_host_cases(dataset: Any) -> CaseListing:
    """List the cases by their files if `dataset.data` names a file for every item, and otherwise by their index."""
    data = getattr(dataset, "data", None)
    paths_by_item = [_get_image_paths(item) for item in data] if isinstance(data, list) else []
    if not paths_by_item or len(paths_by_item) != len(dataset) or not all(paths_by_item):
        return CaseListing([CaseEntry(str(index)) for index in range(len(dataset))])
    unnamed_cases = tuple(Case("", "", ImageSource(paths)) for paths in paths_by_item)
    data_set = assign_case_names(DataSet(Path(), "host", unnamed_cases))
    entries = [create_case_entry(case, partial(_load_host_scan, case)) for case in data_set.cases]
    return CaseListing(entries, data_set.patients_known)


def _get_image_paths(item: object) -> tuple[Path, ...]:
    """Return the item's image files. Without an `image` key, as for phases of a scan, return its first image file."""
    if not isinstance(item, Mapping):
        return ()
    image_files = (
        value
        for key, value in item.items()
        if key != "label" and isinstance(value, str | Path) and get_suffix(Path(value)) in FORMAT_BY_SUFFIX
    )
    image: Any = item.get(IMAGE_KEY, next(image_files, None))
    files = image if isinstance(image, list | tuple) else [image]
    return tuple(map(Path, files)) if all(isinstance(file, str | Path) for file in files) else ()


def _load_host_scan(case: Case) -> Scan:
    path, *other_paths = case.image.paths
    if not other_paths:
        case = replace(case, image=create_image_source(path))
    return restore_stored_orientation(load_scan(case), path)


class _CaseDataset(Dataset):
    """Applies the host's `transform` to each of `cases`."""

    def __init__(self, cases: Sequence[Case], transform: Callable) -> None:
        self.cases = cases
        self.transform = transform

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Any:
        return transform_case(self.cases[index], self.transform)


class _LoadResult(NamedTuple):
    case_index: int
    item: Any
    failure_cause: str | None


class _GuardedDataset(Dataset):
    """Returns the cause of a failure instead of raising it, which would end the data loader's iteration."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _LoadResult:
        try:
            return _LoadResult(index, self.dataset[index], None)
        except Exception as error:
            return _LoadResult(index, None, describe_root_cause(error))


def _collate_loaded_items(
    collate: Callable, results: list[_LoadResult]
) -> tuple[list[tuple[Any, list[int]]], list[tuple[int, str]]]:
    """Return (batch, case indices) pairs and (case index, cause) pairs. Items that do not stack get one batch each."""
    items = {index: item for index, item, cause in results if cause is None}
    failures = [(index, cause) for index, _, cause in results if cause is not None]
    if len(items) > 1:
        with contextlib.suppress(Exception):
            return [(collate(list(items.values())), list(items))], failures
    batches = []
    for index, item in items.items():
        try:
            batches.append((collate([item]), [index]))
        except Exception as error:
            failures.append((index, describe_root_cause(error)))
    return batches, failures
