"""Confidence intervals, paired tests and variance components, from arrays and tables. This package needs no torch."""
