"""Stored configs depend on finding their workflow on the call stack. These tests pin that against MONAI."""

import json

import pytest
from monai.bundle import ConfigWorkflow

from sigmadice.bundle.workflow import find_running_workflow, get_running_workflow
from sigmadice.errors import InputError


@pytest.fixture
def workflow(tmp_path):
    config = {
        "imports": ["$import sigmadice.bundle.workflow as workflow"],
        "component": {"_target_": "sigmadice.bundle.workflow.get_running_workflow"},
        "initialize": ["$workflow.find_running_workflow()"],
        "run": ["$workflow.find_running_workflow()", "@component"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "metadata.json").write_text("{}")
    return ConfigWorkflow(str(tmp_path / "config.json"), logging_file=False, workflow_type=None)


def test_expressions_and_components_find_their_workflow(workflow, monkeypatch):
    monkeypatch.syspath_prepend(workflow.config_root_path)  # Restores `sys.path`, which `run` extends.
    assert workflow.initialize() == [workflow]
    assert workflow.run() == [workflow, workflow]


def test_lookup_depends_on_no_method_name(workflow):
    def evaluate_expression(self):
        return find_running_workflow()

    assert evaluate_expression(workflow) is workflow
    assert evaluate_expression(object()) is None


def test_idle_workflow_is_not_found(workflow):
    assert find_running_workflow() is None
    with pytest.raises(InputError, match="monai.bundle run"):
        get_running_workflow()
