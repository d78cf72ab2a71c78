"""What docs/architecture.md says about the source."""

import ast
import sys
from types import ModuleType

import grimp
import pytest
import torch
from torch import nn

import unshard
from tests.support.command import command
from tests.support.docs import run_example
from tests.support.folders import ROOT
from unshard.formats import registry
from unshard.options import flag

CALLS = [
    node
    for path in (ROOT / "src").rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
]


def test_no_error_is_of_the_base_class():
    assert not [ast.unparse(call) for call in CALLS if call.func.id == "UnshardError"]


def test_messages_name_only_options_that_exist():
    names = {call.args[0].value for call in CALLS if call.func.id == "flag" and isinstance(call.args[0], ast.Constant)}
    assert len(names) > 10 and all(flag(name).startswith(f"{name}=") for name in names)


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("unshard", cache_dir=None)
    circles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.find_shortest_chain(imported, module)
    ]
    assert not circles


@pytest.fixture
def raw_format(monkeypatch):
    module = ModuleType("unshard.formats.raw")
    vars(module).update(run_example("A format"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(registry, "_MODULES", (*registry._MODULES, "raw"))
    registry.formats.cache_clear()
    yield
    registry.formats.cache_clear()


def test_a_format_is_one_file_and_one_line(raw_format, tmp_path):
    model, fresh = nn.LayerNorm(5), nn.LayerNorm(5)
    nn.init.normal_(model.weight)
    unshard.save(tmp_path / "run/model.raw", model)
    assert (tmp_path / "run/model.raw").read_bytes().startswith(b'RAW1{"weight": 5, "bias": 5}\n')
    assert unshard.load(tmp_path / "run", fresh).saved_with.format == "raw"
    assert torch.equal(fresh.weight, model.weight)
    assert command("convert", tmp_path / "run/model.raw", tmp_path / "copy", "--to", "raw").code == 0
    assert unshard.diff(tmp_path / "copy", tmp_path / "run").equal
    assert "raw" in command("convert", "--help").out
