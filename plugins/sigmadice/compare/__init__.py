"""The comparison of uncertainty methods. docs/compare.md describes its file, its budget and its tables."""
