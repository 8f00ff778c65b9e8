"""The built-in MONAI bundles, installed as `sigmadice.bundles`."""
