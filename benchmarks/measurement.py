"""Measurement of wall time and peak memory, and the tables that a benchmark prints."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

# Runs sys.argv[2:], and writes its peak resident memory in KiB to the file sys.argv[1].
MONITOR_SOURCE = """import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(bool(status))"""


@dataclass(frozen=True)
class Cost:
    """The wall time in seconds, and the peak memory in MiB, of one measurement."""

    seconds: float
    megabytes: float


def parse_absolute_path(text: str) -> Path:
    """Convert a command-line argument to an absolute path."""
    return Path(text).resolve()


def measure_call(function: Callable[[], object], device: str = "cpu") -> Cost:
    """Measure one call. The memory is the increase of the peak on `device`, which on a CPU needs Linux."""
    is_gpu = device != "cpu"
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call would reuse freed memory without raising the peak.
        Path("/proc/self/clear_refs").write_text("5")
    read_peak_bytes = torch.cuda.max_memory_allocated if is_gpu else _read_peak_resident_bytes
    initial_bytes = read_peak_bytes()
    start_time = time.perf_counter()
    function()
    if is_gpu:
        torch.cuda.synchronize()
    return Cost(time.perf_counter() - start_time, (read_peak_bytes() - initial_bytes) / 2**20)


def measure_module(*arguments: object, thread_count: int | None = None) -> Cost:
    """Measure `python -m <arguments>` from start to exit. The memory is that of its largest process."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(thread_count)} if thread_count else {})
    module_command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.NamedTemporaryFile("w+") as peak_file:
        # A child inherits its parent's peak, so its parent must be a small process.
        command = [sys.executable, "-S", "-c", MONITOR_SOURCE, peak_file.name, *module_command]
        start_time = time.perf_counter()
        completed = subprocess.run(command, env=environment, capture_output=True, text=True)
        if completed.returncode:
            raise SystemExit(f"{' '.join(module_command)} failed:\n{completed.stderr[-3000:]}")
        return Cost(time.perf_counter() - start_time, int(peak_file.read()) / 1024)


def measure_bundle(bundle_root: Path, config_names: str, thread_count: int | None = None, **settings: object) -> Cost:
    """Measure `python -m monai.bundle run`. `config_names` are joined by "+", as in "inference+uncertainty"."""
    config_files = [str(bundle_root / f"configs/{name}.json") for name in config_names.split("+")]
    settings = {"config_file": config_files, "bundle_root": bundle_root} | settings
    options = [f"--{name}={value}" for name, value in settings.items()]
    return measure_module("monai.bundle", "run", *options, thread_count=thread_count)


class MarkdownTable:
    """Prints a title, and then each row as soon as it is measured."""

    def __init__(self, title: str) -> None:
        self.rows: list[Mapping[str, object]] = []
        print(f"\n## {title}\n", flush=True)

    def add_row(self, row: Mapping[str, object]) -> None:
        """Print `row`. The first row's keys are the header."""
        if not self.rows:
            _print_cells(row)
            _print_cells(["---"] * len(row))
        _print_cells(row.values())
        self.rows.append(row)


def _read_peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _print_cells(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
    return "" if cell is None else str(cell)
