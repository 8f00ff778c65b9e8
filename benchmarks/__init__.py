"""The measurements behind the figures in the documentation.

`scripts/benchmark` runs the modules in `__main__.BENCHMARK_NAMES`, each of which times sigmadice and its alternatives
in one run. The other modules with a `main` function are run as `python -m benchmarks.<module>`.
"""
