"""Figures and HTML pages, made from tables. Imports no torch."""
