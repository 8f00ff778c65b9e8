"""The base class of every part of a calibration file."""

from pydantic import BaseModel, ConfigDict


class StoredModel(BaseModel):
    """An immutable model that rejects unknown fields, NaN and infinity. Its field names are keys of stored JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
