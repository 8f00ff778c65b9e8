"""Normalising patient ids that differ only in how they were typed or exported."""

import re
import unicodedata
from collections.abc import Sequence

# A spreadsheet's renderings of one integer: 7, 007, 7.0, 7,00, '007, ="007" and 1,234. A full stop is not read as a
# thousands separator, because 2.001 may be patient 1 of site 2.
_SPREADSHEET_INTEGER = re.compile(r"""(?:'|=")?(\d+|\d{1,3}(?:[,']\d{3})+?)(?:[.,]0{1,2})?"?""")
_DECIMAL_INTEGER = re.compile(r"(\d+)\.0+")
_DASH_CATEGORY = "Pd"
_INVISIBLE_CATEGORY = "Cf"


def normalize_patient_id(patient_id: str) -> str:
    """Convert a patient id to a key for comparison.

    Args:
        patient_id: the id as it was written.

    Returns:
        A key that ignores letter case, white space, Unicode form and spreadsheet number formatting.
    """
    characters = []
    for character in unicodedata.normalize("NFKC", patient_id).casefold():
        category = unicodedata.category(character)
        if not character.isspace() and category != _INVISIBLE_CATEGORY:
            characters.append("-" if category == _DASH_CATEGORY else character)
    text = "".join(characters)
    if match := _DECIMAL_INTEGER.fullmatch(text) or _SPREADSHEET_INTEGER.fullmatch(text):
        return re.sub(r"\D", "", match[1]).lstrip("0") or "0"
    return text


def unify_patient_ids(patient_ids: Sequence[str]) -> list[str]:
    """Give all spellings of one id the same spelling.

    Args:
        patient_ids: the ids as they were written.

    Returns:
        For each id, the spelling that sorts first among those with the same `normalize_patient_id`.
    """
    key_by_spelling = {spelling: normalize_patient_id(spelling) for spelling in set(patient_ids)}
    first_spelling_by_key = {key_by_spelling[spelling]: spelling for spelling in sorted(key_by_spelling, reverse=True)}
    return [first_spelling_by_key[key_by_spelling[spelling]] for spelling in patient_ids]
