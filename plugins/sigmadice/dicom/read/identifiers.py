"""The identifiers that may be copied from a DICOM header into tables and file names: never a name or a birth date."""

import re

from pydicom import Dataset

from sigmadice.io.files import compute_text_digest

DIGEST_LENGTH = 10
# A shorter family name occurs in unrelated text by chance.
MIN_FAMILY_NAME_LENGTH = 3
DATE_LENGTH = len("YYYYMMDD")


def compute_uid_digest(text: str) -> str:
    """Compute a short identifier that does not reveal its source.

    Args:
        text: One or more UIDs, or a patient's id or name.

    Returns:
        The first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 of `text`.
    """
    return compute_text_digest(text, DIGEST_LENGTH)


def get_patient_id(dataset: Dataset) -> str:
    """Get the id by which a patient's images are grouped.

    Args:
        dataset: The file's attributes.

    Returns:
        PatientID; `patient-<digest>` if that is missing or contains the patient's name or birth date; or an empty
        string if PatientName is missing too.
    """
    patient_id = str(dataset.get("PatientID") or "").strip()
    if not patient_id:
        name = str(dataset.get("PatientName") or "").strip("^ ")
        return f"patient-{compute_uid_digest(name.casefold())}" if name else ""
    if contains_identity(patient_id, dataset):
        normalized_id = "".join(patient_id.casefold().split())
        return f"patient-{compute_uid_digest(normalized_id)}"
    return patient_id


def contains_identity(text: str, dataset: Dataset) -> bool:
    """Test whether text identifies the patient of a file.

    Args:
        text: A PatientID or a file name.
        dataset: The file's attributes.

    Returns:
        Whether `text` contains the birth date, or the family name of a patient who has a given name too.
    """
    birth_date = str(dataset.get("PatientBirthDate") or "")
    patient_name = str(dataset.get("PatientName") or "")
    return _contains_date(text, birth_date) or _contains_family_name(text, patient_name)


def _contains_date(text: str, date: str) -> bool:
    """Find the YYYYMMDD `date` as YYMMDD, DDMMYYYY or MMDDYYYY anywhere in `text`, or as DDMMYY at its start."""
    if len(date) != DATE_LENGTH:
        return False
    year = date[:4]
    month = date[4:6]
    day = date[6:]
    short_year = year[2:]
    compact_text = re.sub(r"[-./]", "", text)
    spellings = (short_year + month + day, day + month + year, month + day + year)
    return any(spelling in compact_text for spelling in spellings) or compact_text.startswith(day + month + short_year)


def _contains_family_name(text: str, patient_name: str) -> bool:
    """Anonymisers copy the PatientID into PatientName, so a name of one component, or with digits, is a pseudonym."""
    components = re.findall(r"[^\^,=]+", patient_name.casefold())
    if len(components) == 1:
        components = components[0].split()
    if len(components) < 2 or re.search(r"\d", patient_name):
        return False
    family_name = re.sub(r"[\W_]", "", components[0])
    return len(family_name) >= MIN_FAMILY_NAME_LENGTH and family_name in re.sub(r"[\W_]", "", text.casefold())
