"""Imports point one way: no file leads back to itself, in Python or in either crate."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest
from helpers import ROOT


def modules(root, suffix, index_names):
    """Each file's text, by the path of its module."""
    found = {}
    for file in root.rglob(f"*{suffix}"):
        parts = file.relative_to(root).with_suffix("").parts
        found[parts[:-1] if parts[-1] in index_names else parts] = file
    return found


def python_imports():
    files, imports = modules(ROOT / "python", ".py", ["__init__"]), {}
    for module, file in files.items():
        package, imports[module] = ".".join(file.relative_to(ROOT / "python").parts[:-1]), set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*resolve_name("." * node.level + (node.module or ""), package).split("."),)
                named = [(*base, alias.name) for alias in node.names if alias.name != "_native"]
                imports[module] |= {name if name in files else base for name in named}
    return imports


def used_paths(tree):
    """The paths of a `use`, with its braces multiplied out."""
    if not (group := re.search(r"([\w:]*)\{([^{}]*)\}", tree)):
        return [
            tuple(path.split(" as ")[0].strip().split("::"))
            for path in tree.split(",")
            if path.strip()
        ]
    paths = ", ".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())
    return used_paths(tree[: group.start()] + paths + tree[group.end() :])


def rust_imports(crate):
    files, uses = modules(ROOT / "rust" / crate / "src", ".rs", ["mod", "lib"]), {}
    for module, file in files.items():
        code = file.read_text("utf-8").split("#[cfg(test)]")[0]
        paths = [
            path
            for tree in re.findall(r"(?m)^(?:pub\S* )?use ([^;]*);", code)
            for path in used_paths(tree)
        ]
        starts = {"crate": (), "super": module[:-1]}
        uses[module] = [
            starts[path[0]] + path[1:] if path[0] in starts else module + path
            for path in paths
            if path[0] in starts or (*module, path[0]) in files
        ]

    def home(path):
        """The file that defines a name, past any that pass it on."""
        module = next(
            path[:length] for length in range(len(path), -1, -1) if path[:length] in files
        )
        passed_on = [other for other in uses[module] if other[-1] == path[-1] and path != module]
        return home(passed_on[0]) if passed_on else module

    return {module: {home(path) for path in paths} - {module} for module, paths in uses.items()}


@pytest.mark.parametrize("part", ["package", "core", "python"])
def test_no_circle_of_imports(part):
    imports = python_imports() if part == "package" else rust_imports(part)
    assert sum(map(len, imports.values())) > len(imports) > 20
    graphlib.TopologicalSorter(imports).prepare()
