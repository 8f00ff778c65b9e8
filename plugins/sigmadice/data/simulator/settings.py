"""The simulator's settings. This module does not import NumPy, so that `--help` can show them quickly."""

from dataclasses import dataclass

from sigmadice.errors import InputError, format_unknown_name_error, raise_problems

# Per density class: the glandular fraction of the breast's central volume, and its compressed thickness in mm.
DENSITIES = {"fatty": (0.08, 60.0), "scattered": (0.2, 55.0), "heterogeneous": (0.35, 48.0), "dense": (0.55, 42.0)}
SHAPES = ("round", "lobulated", "spiculated")
_VALID_RANGES = {
    "size": (32, 4096),
    "field": (100, 400),
    "seed": (0, 2**32 - 1),
    "lesion_size": (1, 25),
    "lesion_density": (0.5, 2),
    "dose": (0.01, 1000),
}


@dataclass(frozen=True)
class SimulationSettings:
    """The distribution of simulated cases. Each case draws one value from each tuple.

    Attributes:
        size: the side of the image in pixels.
        field: the side of the image in mm.
        seed: selects the cases.
        breast_density: keys of `DENSITIES`.
        lesion_shape: members of `SHAPES`.
        lesion_size: nominal radii of the mass in mm.
        lesion_density: attenuations of the mass, relative to glandular tissue.
        dose: in % of the standard exposure.

    Raises:
        InputError: if a value is unknown or out of range, or a mass would be smaller than a pixel.
    """

    size: int = 256
    field: float = 220.0
    seed: int = 0
    breast_density: tuple[str, ...] = tuple(DENSITIES)
    lesion_shape: tuple[str, ...] = SHAPES
    lesion_size: tuple[float, ...] = (5.0, 7.0, 9.0)
    lesion_density: tuple[float, ...] = (1.0, 1.06, 1.1)
    dose: tuple[float, ...] = (100.0,)

    def __post_init__(self) -> None:
        problems = [
            format_unknown_name_error("breast density", name, DENSITIES)
            for name in self.breast_density
            if name not in DENSITIES
        ]
        problems += [
            format_unknown_name_error("lesion shape", name, SHAPES) for name in self.lesion_shape if name not in SHAPES
        ]
        for name, (low, high) in _VALID_RANGES.items():
            setting = getattr(self, name)
            values = setting if isinstance(setting, tuple) else (setting,)
            problems += [
                f"{name.replace('_', ' ')} must be from {low} to {high}, not {value:g}"
                for value in values
                if not low <= value <= high
            ]
        raise_problems(problems)
        if min(self.lesion_size) < self.pixel_size:
            raise InputError(
                f"a mass of radius {min(self.lesion_size):g} mm is smaller than a pixel of {self.pixel_size:.3g} mm; "
                "raise the size or the lesion size"
            )

    @property
    def pixel_size(self) -> float:
        """The side of a pixel in mm."""
        return self.field / self.size
