"""Packaging a trained bundle for the MONAI model zoo."""
