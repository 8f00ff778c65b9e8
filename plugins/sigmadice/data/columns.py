"""Classifying a column of a user's table by its header and its values."""

import re
import unicodedata
from collections.abc import Collection

# Matched against a header's letters alone, in English and the commoner languages of hospital exports.
_PERSONAL_HEADER = re.compile(
    r"birth(?!weight)|dob$|^dob|^born|bday|geburt|gebdat|geboorte|naissance|nacimiento|nascimento|nascita"
    r"|name|naam|nom$|^nom(bre|e)?(d[eu]l?|pa|$)|apellido|cognome|initials|^(first|last|given|family)$"
    r"|^(mrn|ssn|nhs)|mrn$|medicalrecord|address|phone|email|postcode|postalcode|zipcode"
)
PERSON_WORD = re.compile(
    r"pa[tcz]ient[ei]?n?|pat|subject|subj|participant|person|individual|donor|animal|proband"
    r"|volunteer|mouse|rat|child|infant"
)
IDENTIFIER_WORD = re.compile(r"u{0,2}id|identifier|no|nr|num|number|code|key|accession|record|pseudonym|hash")
FREE_TEXT_WORD = re.compile(r"notes?|comments?|remarks?|report|impression|date|datetime|time|timestamp")
FILE_WORD = re.compile(r"file|filename|path|image|img|folder")
# The vocabularies below only keep a column whose values alone cannot show that it is a subgroup.
CATEGORY_WORD = re.compile(
    r"site|scanner|hospital|institution|cent(er|re)|vendor|manufacturer|model|protocol|sequence|dataset|cohort|group"
    r"|subgroup|organ|structure|view|density|subtlety|sex|gender|pathology|diagnosis|histology|modality|laterality"
    r"|side|birads|rads|acr|grade|stage|race|ethnicity|country|region|shape|margins?|contrast|phase|kernel|quality"
    r"|type|subtype|category|class|status|split|fold|part|source|assessment|visit|timepoint|arm|location|position"
    r"|device|machine|tracer|treatment|outcome|disease|finding|difficulty|malignancy|severity"
)
MEASUREMENT_WORD = re.compile(
    r"age|weight|birthweight|height|bmi|size|diameter|volume|area|dose|thickness|spacing|density|contrast|score|year"
    r"|slices?|count|width|length|kvp|suv|psa|noise|snr|strength|radius|mm|cm|ml|percent"
)
# The measurements that plausibly have five or more digits.
_LARGE_MEASUREMENT_WORD = re.compile(r"volume|area|count|size|mm|ml")
# A multiple of 100 is a setting, such as a dose, not a serial number.
_SERIAL_NUMBER_VALUE = re.compile(r"\d{3,}(?!00)\d\d")
_MAX_CATEGORY_LEVEL_COUNT = 6
CATEGORY_VALUE = re.compile(
    r"[a-z]|[-+]?\d{1,2}(\.\d)?[a-c+]?|[cp]?[tnmg][0-4x][a-c]?|i{1,3}|iv|yes|no|true|false|left|right|both|(fe)?male"
    r"|[lr]?(cc|mlo)|ap|pa|ct|mri?|pet|benign|malignant|normal|abnormal|positive|negative|low|medium|high|mild|moderate"
    r"|severe|small|large|good|poor|pre|post|train(ing)?|val(idation)?|test|unknown|other|none|n/?a",
    re.IGNORECASE,
)
NUMBER_VALUE = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?|n/?a|nan", re.IGNORECASE)
FRACTION_VALUE = re.compile(r"[-+]?\d{1,4}[.,]0*[1-9]\d*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_VALUE = re.compile(
    r"\b\d{4}([-/.])\d\d?\1\d\d?|\b\d\d?([-/.])\d\d?\2(\d\d){1,2}\b|^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"
    rf"|\b\d\d?[-. ]*{_MONTH}[-, ]*\d\d|\b{_MONTH} \d\d?,? \d{{4}}",
    re.IGNORECASE,
)
# Five digits in a row, a telephone number, a UID, an e-mail address, a DICOM person name, a file, or a sentence.
IDENTIFIER_VALUE = re.compile(
    r"(?<![\d.,])\d{5}|\d{3}[- ]\d{3,}|(\d+\.){4}|\w@\w|[^\W\d]\^[^\W\d]|\.[a-zA-Z]{3}(\.gz)?$|(\S+\s+){7}"
)


def split_header(header: str) -> list[str]:
    """Split a header into words, also at camelCase boundaries.

    Args:
        header: the column's header.

    Returns:
        Its words in lower case, without accents, digits or punctuation.
    """
    unaccented = unicodedata.normalize("NFKD", header).encode("ascii", "ignore").decode()
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented).lower())


def has_word(header: str, pattern: re.Pattern[str]) -> bool:
    """Search the words of a header.

    Args:
        header: the column's header.
        pattern: one of this module's `*_WORD` patterns.

    Returns:
        Whether a whole word matches `pattern`.
    """
    return any(pattern.fullmatch(word) for word in split_header(header))


def is_personal_header(header: str) -> bool:
    """Test whether a header announces personal data.

    Args:
        header: the column's header.

    Returns:
        True for a person's name, birth date, contact details or record number.
    """
    letters = "".join(split_header(header))
    is_category_name = re.search(rf"({CATEGORY_WORD.pattern})name$", letters)
    return bool(_PERSONAL_HEADER.search(letters)) and not is_category_name


def is_category_header(header: str) -> bool:
    """Test whether a header names a usual grouping variable.

    Args:
        header: the column's header.

    Returns:
        Whether its last noun is one, as in `breast_density` or `site_name`.
    """
    words = [word.removesuffix("name") for word in split_header(header) if word != "name"]
    last_word = re.sub(r"^(patient|breast|lesion|tumou?r)", "", words[-1]) if words else ""
    return bool(CATEGORY_WORD.fullmatch(last_word))


def is_measurement(header: str, values: Collection[str]) -> bool:
    """Test whether a column holds a measured quantity.

    Args:
        header: the column's header.
        values: its distinct non-blank cells.

    Returns:
        True for numbers that are fractional, or under the header of a quantity such as `age`, unless they are dates
        or mostly serial numbers.
    """
    if has_word(header, IDENTIFIER_WORD) or not all(map(NUMBER_VALUE.fullmatch, values)):
        return False
    if any(map(DATE_VALUE.search, values)):
        return False
    if any(map(FRACTION_VALUE.fullmatch, values)):
        return True
    quantity = re.sub(r"^(patient|lesion|tumou?r|slice)", "", header)
    serial_numbers = list(filter(_SERIAL_NUMBER_VALUE.fullmatch, values))
    if 2 * len(serial_numbers) >= len(values) > 0 and not has_word(quantity, _LARGE_MEASUREMENT_WORD):
        return False
    return has_word(quantity, MEASUREMENT_WORD)


def are_category_values(values: Collection[str]) -> bool:
    """Test whether a column's values can identify nobody.

    Args:
        values: its distinct non-blank cells.

    Returns:
        True for a few grades or usual category names.
    """
    return len(values) <= _MAX_CATEGORY_LEVEL_COUNT and all(CATEGORY_VALUE.fullmatch(value) for value in values)
