"""The flag on every mask of a class that the model did not learn."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from sigmadice.data.structures import format_name_list

UNLEARNT_CLASS_REASON = "class was not learnt"


def get_unlearnt_class_reasons(results: pd.DataFrame, unlearnt_classes: Collection[str]) -> pd.Series:
    """Flag the rows of unlearnt classes. Their empty masks are no evidence of absence, and the others are wrong.

    Args:
        results: Rows of results.csv, with `class`.
        unlearnt_classes: The names of the classes that the model did not learn.

    Returns:
        `UNLEARNT_CLASS_REASON` or "" for each row.
    """
    is_unlearnt = results["class"].isin(list(unlearnt_classes))
    return pd.Series(np.where(is_unlearnt, UNLEARNT_CLASS_REASON, ""), index=results.index)


def format_unlearnt_class_note(unlearnt_classes: Collection[str]) -> str:
    """Format the note that a run prints, and shows in its worklist.

    Args:
        unlearnt_classes: The names of the run's classes that the model did not learn; at least one.

    Returns:
        Two sentences.
    """
    noun = "class" if len(unlearnt_classes) == 1 else "classes"
    return (
        f"The model did not learn the {noun} {format_name_list(unlearnt_classes)}, so every case goes to review. "
        "An empty mask of such a class does not mean that the structure is absent."
    )
