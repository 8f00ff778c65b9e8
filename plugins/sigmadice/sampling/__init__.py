"""Stochastic forward passes of a network, and their accumulation into maps and masks."""
