"""The sources of randomness of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from sigmadice.errors import InputError, format_unknown_name_error
from sigmadice.sampling.augmentation import Augmentation

__all__ = ["Sampler"]

SAMPLER_NAMES = ("ensemble", "dropout", "sde", "tta")


@dataclass(frozen=True)
class Sampler:
    """A combination of sources of randomness.

    Attributes:
        ensemble: Whether the passes cycle through several networks.
        dropout: Whether the network's own dropout is enabled.
        sde: Whether an SDE U-Net's own noise is enabled.
        tta: The test-time augmentation, or None.
        fast: Whether to skip confident windows and stop a case once it has converged. That changes the result slightly.
    """

    ensemble: bool = False
    dropout: bool = False
    sde: bool = False
    tta: Augmentation | None = None
    fast: bool = False

    @classmethod
    def from_name(cls, name: str | Sequence[str]) -> "Sampler":
        """Parse a name such as `dropout` or `ensemble+tta`.

        Args:
            name: Items of `SAMPLER_NAMES`, joined by `+` or `,`, or as a list. Case is ignored.

        Returns:
            The sampler, with the default augmentation for `tta`.

        Raises:
            InputError: If an item is unknown, or `name` is no string or list.
        """
        if not isinstance(name, Sequence):
            raise InputError(f"sampler must be a name, a list of names or a Sampler, not {name!r}")
        text = name if isinstance(name, str) else "+".join(map(str, name))
        sources = [source.strip().lower() for source in text.replace(",", "+").split("+")]
        for source in sources:
            if source not in SAMPLER_NAMES:
                raise InputError(
                    format_unknown_name_error("sampler", source, SAMPLER_NAMES)
                    + f" (auto, or any of {', '.join(SAMPLER_NAMES)} joined by +)"
                )
        return cls(
            ensemble="ensemble" in sources,
            dropout="dropout" in sources,
            sde="sde" in sources,
            tta=Augmentation() if "tta" in sources else None,
        )

    @property
    def name(self) -> str:
        """The enabled sources, joined by `+`."""
        return "+".join(name for name in SAMPLER_NAMES if getattr(self, name))

    @property
    def identity(self) -> str:
        """The name, with the settings that differ from their defaults. A calibration is bound to it."""
        identity = self.name
        if self.tta not in (None, Augmentation()):
            identity += f" {self.tta}"
        if self.fast:
            identity += " (fast)"
        return identity

    @property
    def varies_model(self) -> bool:
        """Whether the variance between passes is epistemic. Augmentation alone varies the image and not the model."""
        return self.ensemble or self.dropout or self.sde
