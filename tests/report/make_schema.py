"""Derives the JSON report's schema from the dataclasses. Run it to rewrite the published file."""

import ast
import dataclasses
import enum
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from itertools import pairwise
from pathlib import Path

import calib.report
from calib.formats import REPORT_FORMAT, REPORT_VERSION
from calib.objective.check import Outcome
from calib.report.report import Report

PUBLISHED = Path(calib.report.__file__).with_name("report.schema.json")
# The writer turns a float that is not finite into null.
SCALARS = {
    str: "string",
    Path: "string",
    int: "integer",
    bool: "boolean",
    float: ["number", "null"],
    type(None): "null",
}


def make_schema():
    definitions = {}
    report = describe_class(Report, definitions)
    header = {"format": {"const": REPORT_FORMAT}, "version": {"const": REPORT_VERSION}, "passed": {"type": "boolean"}}
    for described in (report, definitions["NextStep"]):
        described["properties"]["command_line"] = {"type": ["string", "null"], "description": "To paste in a shell."}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "calib report",
        "type": "object",
        "properties": header | {"outcome": describe(Outcome, definitions)} | report["properties"],
        "required": [*header, *report["required"]],
        "$defs": definitions,
    }


def describe(kind, definitions):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        definitions[kind.__name__] = describe_class(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    if kind == float | None:
        return describe(float, definitions)
    if origin in (types.UnionType, typing.Union):
        # A function is written as its name.
        arguments = [option for option in arguments if typing.get_origin(option) is not Callable]
        options = [describe(option, definitions) for option in arguments]
        return {"type": [o["type"] for o in options]} if all(a in SCALARS for a in arguments) else {"anyOf": options}
    if origin is typing.Literal or isinstance(kind, enum.EnumType):
        return {"enum": [str(value) for value in arguments or kind]}
    if origin is tuple:
        return {"type": "array", "items": describe(arguments[0], definitions)}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": describe(arguments[1], definitions)}
    return {} if kind is object else {"type": SCALARS[kind]}


def describe_class(kind, definitions):
    (node,) = ast.parse(inspect.getsource(kind)).body
    properties = {name: describe(hint, definitions) for name, hint in typing.get_type_hints(kind).items()}
    for field, following in pairwise(node.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            properties[field.target.id]["description"] = following.value.value
    # A field that was added after version 1 has a default, but for the outcome, and older reports lack it.
    required = [item.name for item in dataclasses.fields(kind) if item.default is item.default_factory is MISSING]
    required = [name for name in required if name != "outcome"]
    described = {"description": ast.get_docstring(node)} if ast.get_docstring(node) else {}
    return {**described, "type": "object", "properties": properties, "required": required}


if __name__ == "__main__":
    PUBLISHED.write_text(json.dumps(make_schema(), indent=1) + "\n")
