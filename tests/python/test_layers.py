"""Includes point one way, and only the folders that are meant to name a vendor or Python do."""

import re
from pathlib import Path

import onefold

SOURCES = Path(__file__).resolve().parents[2] / "src"
# From the bottom up, as in docs/architecture.md. Folders of one layer never include each other.
LAYERS = [
    "base",
    "device parallel data report",
    "ops",
    "model backends",
    "checkpoint train rollout",
    "plan rewards chat",
    "host",
    "checks cli",
    "run sampling",
    "rl preference serve",
    "commands",
    "bindings",
]
LAYER_OF = {folder: index for index, layer in enumerate(LAYERS) for folder in layer.split()}
INCLUDES = [
    (path.relative_to(SOURCES), name)
    for path in SOURCES.rglob("*.*")
    for name in re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE)
]


def test_every_folder_has_its_layer_and_its_row_in_the_manual():
    assert {folder.name for folder in SOURCES.iterdir()} == LAYER_OF.keys()
    page = (SOURCES.parent / "docs/architecture.md").read_text()
    assert [folder for folder in LAYER_OF if f"| `{folder}` |" not in page] == []


def test_no_module_hides_a_function_of_the_package():
    modules = {path.stem for path in (SOURCES.parent / "python/onefold").iterdir()}
    assert modules & set(onefold.__all__) == set()


def test_includes_point_down():
    def points_up(folder, other):
        return other != folder and LAYER_OF.get(other, -1) >= LAYER_OF[folder]

    assert len(INCLUDES) > 1000
    assert [(path, name) for path, name in INCLUDES if points_up(path.parts[0], name.split("/")[0])] == []


def test_only_the_edges_name_a_vendor_or_python():
    for pattern, allowed in [
        (r"backends/\w+/", {"backends", "bindings"}),
        (r"pybind11/|Python\.h", {"bindings"}),
    ]:
        assert {path.parts[0] for path, name in INCLUDES if re.match(pattern, name)} == allowed
