import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sigmadice.bundle.template import read_config
from sigmadice.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    for page in PAGES:
        for filename, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / filename if filename else page
            assert target.exists(), (page.name, filename)
            assert not anchor or anchor in list_anchors(target), (page.name, filename, anchor)


def test_commands_parse_and_name_settings_that_exist():
    known_settings = {name for path in ROOT.glob("bundles/*/configs/*.json") for name in read_config(path)}
    for arguments in (arguments for page in PAGES for arguments in extract_commands(page)):
        if arguments[0] == "sigmadice":
            assert build_parser().parse_args(arguments[1:]).run
        elif "monai.bundle" in arguments and "run" in arguments:
            options = {argument[2:] for argument in arguments[arguments.index("run") :] if argument.startswith("--")}
            assert options <= known_settings | {"config_file", "cases", "run_id"}, arguments


@pytest.mark.slow
def test_python_examples_run(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(extract_code_blocks(ROOT / "docs/python.md", "python")))
    output = subprocess.check_output([sys.executable, "page.py"], cwd=tmp_path, text=True)
    assert "torch.Size([2, 2, 64, 64]) torch.Size([2, 1, 64, 64])" in output
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.slow
def test_bundle_guide_commands_run(tmp_path):
    commands = extract_code_blocks(ROOT / "docs/bundles.md", "sh")[0]
    guide = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH\n{commands}"
    subprocess.run(["bash", "-e", "-c", guide], cwd=tmp_path, check=True)
    assert (tmp_path / "model/models/review_calibration.json").exists()
    assert len(list(tmp_path.glob("today/maps/*/mask.png"))) == 120
    assert (tmp_path / "tested/report.html").exists()
