"""Atomic writes, locks, tables, YAML, size limits and format versions."""
