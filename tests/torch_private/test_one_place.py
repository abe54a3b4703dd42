"""No private name of torch is used outside safeckpt/torch_private."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import safeckpt

PACKAGE = Path(safeckpt.__file__).parent
# storage/ may not import torch, which import-linter checks.
EXEMPT = ("torch_private", "storage")
#: Private names that are not torch's: the standard library's, Lightning's and transformers'.
OTHERS = {
    *("_member_map_", "_missing_", "_name_", "_value_", "_member_type_", "_numeric_repr_"),
    *("_iter_member_", "_iter_member_by_value_", "_iter_member_by_def_", "_create_pseudo_member_"),
    *("_asdict", "_fields", "_make", "_replace", "_exit", "_getframe", "_config"),
    *("_register_atexit", "_run_exitfuncs", "_staging"),
    *("_FabricOptimizer", "_FabricModule", "_forward_module", "_FabricDataLoader", "_dataloader"),
    "_keys_to_ignore_on_load_unexpected",
    "_keys_to_ignore_on_load_missing",
}


def used(tree):
    """The private names in attributes, imports, and strings that are a name or a dotted path."""
    texts, nodes = [], list(ast.walk(tree))
    endings = {part for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values[1:]}
    for node in set(nodes) - endings:
        if isinstance(node, ast.Attribute):
            texts.append(node.attr)
        elif isinstance(node, ast.alias):
            texts.append(node.name)
        elif isinstance(node, ast.ImportFrom):
            texts.append(node.module or "")
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            texts.append(str(node.value))
    return {part for text in texts for part in text.split(".") if re.match(r"_[A-Za-z]", part)}


def defined(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
        elif isinstance(node, ast.Dict):
            names.update(key.value for key in node.keys if isinstance(key, ast.Constant))
    return names


def strays(sources):
    """Names that safeckpt did not define. One that torch has too must be the same file's own."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    torchs = set().union(*(used(t) for p, t in trees.items() if p.startswith("torch_private/")))
    ours = set().union(*map(defined, trees.values())) - torchs
    return {
        f"{path}: {name}"
        for path, tree in trees.items()
        if not path.startswith(tuple(f"{each}/" for each in EXEMPT))
        and not path.endswith("/private.py")  # the one place for a framework's private names
        for name in used(tree) - defined(tree) - ours - OTHERS
    }


def sources():
    return {p.relative_to(PACKAGE).as_posix(): p.read_text() for p in PACKAGE.rglob("*.py")}


def test_private_torch_names_are_used_in_one_place():
    assert strays(sources()) == set()


@pytest.mark.slow
def test_the_scan_finds_attributes_imports_and_strings():
    new = "from torch._a import _b\nx._c = y._parameters\ngetattr(x, '_d'), modules['torch._e.f']"
    found = {each for each in strays(sources() | {"new.py": new}) if each.startswith("new.py")}
    assert found == {f"new.py: _{name}" for name in (*"abcde", "parameters")}


IMPORT = """
import importlib, pkgutil, sys, safeckpt.torch_private as package
for each in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{each.name}")
print({"torch.distributed.tensor", "torch.distributed.fsdp", "torch._dynamo"} & sys.modules.keys())
"""


def test_importing_it_loads_none_of_the_slow_parts_of_torch():
    assert subprocess.check_output([sys.executable, "-c", IMPORT], text=True) == "set()\n"
