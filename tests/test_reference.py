"""docs/reference.md has every public name with its real signature, and no other name."""

import ast
import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import tokendraw as td
from helpers import ROOT
from test_promises import public_objects
from tokendraw import hosts
from tokendraw._engine.request import RequestMaker, RequestOptions
from tokendraw._engine.runner import Options

PACKAGE = Path(td.__file__).parent
PAGE = (ROOT / "docs" / "reference.md").read_text("utf-8")
OPTIONS_SECTION = re.compile(r"^### Request options\n.*?(?=^#)", re.MULTILINE | re.DOTALL)
# The page shows no constructor for these dataclasses, which users only receive.
RESULTS = td.Chunk, td.Detection, td.Generation, td.ParsedRequest, td.Stats, td.ToolCall


def first_cells(text):
    """Each piece of code in a table's first column, with the rest of its row."""
    for first, rest in re.findall(r"^\|([^|]*)\|(.*)", text, re.MULTILINE):
        for code in re.findall("`([^`]*)`", first):
            yield code, rest


def normalised(shape):
    """A signature or an `=default`, with its quotes and spaces made uniform."""
    if shape.startswith("="):
        return f"={ast.literal_eval(shape[1:])!r}"
    if shape in ("", "(*, ...)"):
        return shape
    return f"({ast.unparse(ast.parse(f'def f{shape}: pass').body[0].args)})"


def documented(page):
    """Each full name on the page, with its signature or its default."""
    _, *parts = re.split(r"^## `(.*)`$", OPTIONS_SECTION.sub("", page), flags=re.MULTILINE)
    for module, section in zip(parts[::2], parts[1::2], strict=True):
        owner = None
        for code, _ in first_cells(section):
            dot, name, shape = re.fullmatch(r"(\.?)(\w+)(.*)", code).groups()
            if not dot:
                owner = f"{module}.{name}"
            yield f"{owner}.{name}" if dot else owner, normalised(shape)


def signature(value):
    if value in RESULTS or getattr(value, "_is_protocol", False):
        return ""
    if dataclasses.is_dataclass(value):
        return "(*, ...)"
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    if inspect.isclass(value) and not parameters:
        return ""
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return normalised(str(inspect.Signature(plain)).replace("Ellipsis", "..."))


def instance_attributes(cls):
    """The public attributes that a class declares, or sets on `self`, which `vars` misses."""
    names = set(inspect.get_annotations(cls))
    for method in filter(inspect.isfunction, vars(cls).values()):
        if Path(method.__code__.co_filename).is_relative_to(PACKAGE):
            names.update(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(method)))
    return [name for name in names if not name.startswith("_")]


@pytest.fixture(scope="module")
def public():
    shapes = {}
    for name, value in public_objects():
        shapes.setdefault(name, signature(value) if callable(value) else "")
        if inspect.isclass(value):
            for attribute in instance_attributes(value):
                shapes.setdefault(f"{name}.{attribute}", "")
        if dataclasses.is_dataclass(value) and value not in RESULTS:
            for field in dataclasses.fields(value):
                shapes[f"{name}.{field.name}"] = f"={field.default!r}"
    return shapes


def test_the_page_has_each_public_name_once_with_its_signature(public):
    assert sorted(documented(PAGE)) == sorted(public.items())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("`.cancel(request)`", ""),
        ("`.cancel(request)`", "`.cancel(request)`, `.pause(request)`"),
        ("`.cancel(request)`", "`.cancel()`"),
        ("`.cancel(request)`", "`.cancel(request, force)`"),
        ("`.top_k=0`", "`.top_k=40`"),
    ],
)
def test_a_wrong_page_is_noticed(public, old, new):
    assert len(set(documented(PAGE.replace(old, new))) ^ set(public.items())) in (1, 2)


def test_every_host_module_has_a_section():
    names = {each.name for each in pkgutil.iter_modules(hosts.__path__) if each.name[0] != "_"}
    assert set(re.findall(r"^## `tokendraw\.hosts\.(\w+)`", PAGE, re.MULTILINE)) == names


def test_the_request_options_and_their_defaults():
    listed = [code.partition("=") for code, _ in first_cells(OPTIONS_SECTION.search(PAGE)[0])]
    names = [name for name, _, _ in listed]
    assert sorted(names) == sorted(Options.__annotations__)
    assert set(names[:-3]) == set(RequestOptions.__annotations__)
    parameters = inspect.signature(RequestMaker).parameters
    assert {name: ast.literal_eval(default) for name, _, default in listed if default} == {
        name: parameters[name].default for name in names if name in parameters
    }


def test_every_function_and_class_links_to_its_explanation():
    rows = first_cells(PAGE)
    unlinked = {code for code, rest in rows if code[0] != "." and "](" not in rest}
    options = {code for code, _ in first_cells(OPTIONS_SECTION.search(PAGE)[0])}
    assert unlinked <= options
