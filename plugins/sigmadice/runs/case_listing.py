"""The list of a run's cases and failures, and the interface of a data loader that skips unreadable cases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sigmadice.data.cases import Case, ClassOrigin
from sigmadice.data.scans import Scan
from sigmadice.errors import InputError, describe_root_cause


@dataclass(frozen=True)
class CaseEntry:
    """One case of a run.

    Attributes:
        name: the case name.
        file: the path of its first image file, or "" if it has none.
        load: reads the scan. It is None for a case that exists only as tensors in a batch.
    """

    name: str
    file: str = ""
    load: Callable[[], Scan] | None = None


@dataclass
class CaseListing:
    """The cases of a run, and what its report says about them.

    Attributes:
        entries: the cases, in the order of loading.
        patients_known: whether the data set says which cases belong to one patient.
        class_names: the name of each label value, if the data set has names.
        notes: sentences for the report.
        failures: the rows of failures.csv.
        class_origin: where the numbering of `class_names` comes from.
    """

    entries: Sequence[CaseEntry] = ()
    patients_known: bool = False
    class_names: Mapping[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    class_origin: ClassOrigin = "stored"

    def record_failure(self, entry: CaseEntry, cause: object) -> None:
        """Add a row to `failures`.

        Args:
            entry: the case that failed.
            cause: a message or an exception. A leading path of the case's file is removed.
        """
        message = str(cause).removeprefix(f"{entry.file}: ")
        self.failures.append({"case": entry.name, "file": entry.file, "cause": message})


def create_case_entry(case: Case, load: Callable[[], Scan] | None = None, name: str | None = None) -> CaseEntry:
    """Create the entry of a data set's case.

    Args:
        case: the case.
        load: reads its scan.
        name: replaces the case's name, as for one of several crops of an image.

    Returns:
        The entry.
    """
    return CaseEntry(name or case.name, str(case.image.paths[0]), load)


class CaseBatchLoader:
    """The base of an evaluator's data loader that reports which cases the latest batch holds.

    It has no length, because an unreadable file is detected only when it is loaded.

    Attributes:
        listing: all cases, to which a subclass adds those that fail to load.
        current_entries: the cases of the batch that was yielded last.
    """

    listing: CaseListing
    current_entries: Sequence[CaseEntry] = ()

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


def describe_failure(error: Exception) -> str:
    """Describe why a case failed, for failures.csv.

    Args:
        error: what the case raised.

    Returns:
        The whole message of an `InputError`, or else the type and first line of the root cause.
    """
    return str(error) if isinstance(error, InputError) else describe_root_cause(error, include_type=True)
