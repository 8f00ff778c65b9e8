"""Commands that need no network start without the slow imports. import-linter checks the layers."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("code", "slow_modules"),
    [
        ("import sigmadice.cli as cli; cli.build_parser().format_help()", {"torch", "monai", "numpy", "pandas"}),
        ("import sigmadice.report.study", {"torch", "monai"}),
    ],
)
def test_help_and_report_do_not_import_slow_modules(code, slow_modules):
    output = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert "sigmadice" in output.split()
    assert not slow_modules & set(output.split())
