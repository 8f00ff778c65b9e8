"""Measures per case and class, computed from draws, masks and labels. docs/results.md defines each measure."""
