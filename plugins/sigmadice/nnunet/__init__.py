"""The nnU-Net plugin. Only `export` works without nnU-Net installed."""

from pathlib import Path

TRAINER_DIRECTORY = Path(__file__).with_name("trainers")
