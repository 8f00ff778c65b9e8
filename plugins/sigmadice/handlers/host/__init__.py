"""Adapters for the loader, geometry, labels and postprocessing of a host evaluator."""
