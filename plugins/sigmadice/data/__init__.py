"""Data sets: cases, their pixels, splits, mixes and the simulator. No torch."""
