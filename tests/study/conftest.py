import json
from pathlib import Path

import pytest
import yaml

from sigmadice.data.simulator.dataset import write_simulation
from sigmadice.data.simulator.settings import SimulationSettings
from sigmadice.jobs.settings import RESERVED_TRAIN_SETTINGS
from sigmadice.study import runner
from sigmadice.study.training import train_and_evaluate

SMALL_STUDY_SETTINGS = {
    "patient": "patient",
    "synthetic": "synthetic",
    "scenarios": ["replacement"],
    "levels": [50],
    "splits": [0],
    "seeds": [0],
    "passes": 3,
    "crop": 16,
    "compute": "cpu",
    "train": {"steps": 4},
}
MOCK_BUNDLE_SOURCE = '''
"""A mock of training, whose weights and Dice values are checksums of its inputs."""
import json, os, pathlib, zlib
from sigmadice.data.samples import index_dataset

def list_samples(dataset_path):
    return index_dataset(pathlib.Path(dataset_path), 16, "exclude").samples

def write_run(output_dir, dataset_dir, weights, sample_range):
    directory = pathlib.Path(output_dir)
    (directory / "previews").mkdir(parents=True)
    rows = [f"{sample.name},{zlib.crc32(weights + sample.content_digest.encode()) / 2**32},{sample.subgroups['view']}"
            for sample in list_samples(dataset_dir)[sample_range]]
    (directory / "results.csv").write_text("\\n".join(["case,dice,view", *rows, ""]))
    (directory / "passes.csv").write_text("case,pass\\n")
    (directory / "run.json").write_text(json.dumps({"subgroups": ["view"]}))
    (directory / "previews" / f"{rows[0].split(',')[0]}.jpg").write_bytes(weights)

def train_model(bundle_root, dataset_dir, synthetic_dir, output_dir, settings):
    if os.environ.get("FAIL_AT_P") == str(int(settings[0])):
        raise MemoryError("out of memory")
    digests = [sample.content_digest for path in (dataset_dir, synthetic_dir) if path for sample in list_samples(path)]
    weights = str(zlib.crc32(repr((digests, settings)).encode())).encode()
    for name, content in ("models/model.pt", weights), ("docs/curves.csv", b"step,loss\\n1,0.5\\n"):
        pathlib.Path(bundle_root, name).parent.mkdir(exist_ok=True)
        pathlib.Path(bundle_root, name).write_bytes(content)
    write_run(output_dir, dataset_dir, weights, slice(0, 2))

def evaluate_model(bundle_root, dataset_dir, output_dir):
    write_run(output_dir, dataset_dir, pathlib.Path(bundle_root, "models/model.pt").read_bytes(), slice(2, 5))
'''


class StudyProject:
    """A directory with a simulated patient and synthetic data set, in which a test writes and runs study files."""

    def __init__(self, directory):
        self.directory = directory
        self.output_directory = directory / "out"
        self.settings = dict(SMALL_STUDY_SETTINGS)
        self.simulate_dataset("patient", seed=1, cases=16)
        self.simulate_dataset("synthetic", seed=2, cases=12)

    def simulate_dataset(self, name, seed, cases):
        write_simulation(self.directory / name, SimulationSettings(size=48, field=120, seed=seed), cases)

    def write_study_file(self, **settings):
        study_path = self.directory / "study.yaml"
        study_path.write_text(yaml.safe_dump(self.settings | settings))
        return study_path

    def run_study(self, output_name="out", **settings):
        return runner.run_study(self.write_study_file(**settings), self.directory / output_name)

    def read_tables(self, output_name="out"):
        """Return the lines of every table, without the `seconds` column of trainings.csv."""
        tables = {path.name: path.read_text().splitlines() for path in (self.directory / output_name).glob("*.csv")}
        return tables | {"trainings.csv": [line.rpartition(",")[0] for line in tables["trainings.csv"]]}

    def read_weights(self, output_name="out"):
        """Return the content of each published bundle's model.pt, by bundle name."""
        paths = (self.directory / output_name).glob("bundles/*/models/model.pt")
        return {path.parents[1].name: path.read_bytes() for path in paths}


class InProcessPool:
    """A worker pool that runs each job in this process, which saves the seconds that importing MONAI takes."""

    capacity = 1

    def __init__(self):
        self.submitted_names = []

    def submit_job(self, job):
        self.submitted_names.append(job.name)
        self.job = job

    def poll_finished_jobs(self):
        try:
            train_and_evaluate(self.job, "cpu")
        except SystemExit:
            return [(self.job, "exited")]
        return [(self.job, "")]

    def close(self):
        pass


@pytest.fixture
def project(tmp_path):
    return StudyProject(tmp_path)


@pytest.fixture
def pool(monkeypatch):
    pool = InProcessPool()
    monkeypatch.setattr(runner, "create_worker_pool", lambda *_: pool)
    return pool


@pytest.fixture
def mock_project(project, pool, monkeypatch):
    """A project with a mock bundle named `tiny`, whose report is not rendered."""
    bundle_root = project.directory / "tiny"
    (bundle_root / "configs").mkdir(parents=True)
    # As in the zoo's bundles, evaluation imports a module of `scripts` that training does not.
    (bundle_root / "scripts").mkdir()
    sources = {"__init__": "", "code": MOCK_BUNDLE_SOURCE, "scoring": "from scripts.code import evaluate_model"}
    for name, source in sources.items():
        (bundle_root / "scripts" / f"{name}.py").write_text(source)
    path_arguments = {name: f"@{name}" for name in ("bundle_root", "dataset_dir", "output_dir")}
    train_arguments = {"synthetic_dir": "@synthetic_dir", "settings": ["@p", "@q", "@split", "@seed", "@steps"]}
    configs = {
        "train": dict.fromkeys(RESERVED_TRAIN_SETTINGS)
        | {"steps": 1, "run": [{"_target_": "scripts.code.train_model", **path_arguments, **train_arguments}]},
        "evaluate": {"run": [{"_target_": "scripts.scoring.evaluate_model", **path_arguments}]},
        "metadata": {},
    }
    for name, config in configs.items():
        (bundle_root / "configs" / f"{name}.json").write_text(json.dumps(config))
    project.settings["bundle"] = "tiny"
    monkeypatch.setattr("sigmadice.report.study.write_study_report", lambda directory: Path(directory, "report.html"))
    # A full garbage collection after each model takes longer than the mock models do.
    monkeypatch.setattr("sigmadice.jobs.stages.gc.collect", lambda: 0)
    return project
