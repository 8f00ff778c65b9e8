"""Users' YAML files: scalar types, errors, validation and paths."""

from pathlib import Path

import pytest
from pydantic import BaseModel

from sigmadice.errors import InputError
from sigmadice.io.yaml_files import read_validated_yaml, read_yaml, resolve_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ambiguous_scalars_stay_strings_in_every_encoding(tmp_path, encoding):
    text = "a: [007, 2024_01, no, 2024-01-02, 1e-3, 0, -4, 0.5, True, null]\r\nb: data\\née\r\n"
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    expected_values = ["007", "2024_01", "no", "2024-01-02", 0.001, 0, -4, 0.5, True, None]
    assert read_yaml(tmp_path / "s.yaml") == {"a": expected_values, "b": "data\\née"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\na: 2", "line 2: the key 'a' appears twice"),
        ('a: "C:\\data"', "without double quotes"),
        ("[" * 5000, "limit"),
        ("a: &a [*a]", "limit"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20)), "limit"),
        ("#" * 2**19, "limit"),
        ("a: !!python/name:os.getcwd", "constructor"),
    ],
    ids=range(7),
)
def test_faulty_yaml_names_its_cause(tmp_path, text, cause):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=f"s.yaml.*{cause}"):
        read_yaml(tmp_path / "s.yaml")


class ExampleSettings(BaseModel):
    name: str
    seeds: int = 1


def test_keys_ignore_letter_case_and_null_selects_the_default(tmp_path):
    (tmp_path / "s.yaml").write_text("Name: a\nseeds:")
    assert read_validated_yaml(tmp_path / "s.yaml", ExampleSettings) == ExampleSettings(name="a")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- a", "needs at least 'name: ...'"),
        ("nmae: a", "unknown key 'nmae'; did you mean 'name'"),
        ("seeds: 2", "name: this key is required"),
        ("name: a\nseeds: many", "seeds: input should be a valid integer.*not 'many'"),
    ],
)
def test_invalid_settings_name_their_key(tmp_path, text, cause):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=f"s.yaml.*{cause}"):
        read_validated_yaml(tmp_path / "s.yaml", ExampleSettings)


def test_windows_separators_are_resolved():
    assert resolve_path(Path("/study"), " .\\images\\a b.png") == Path("/study/images/a b.png")
