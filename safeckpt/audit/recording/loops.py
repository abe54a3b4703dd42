"""Reads from the script's source which variables a loop sets anew, and which it carries along."""

import ast
import functools
import linecache
from collections.abc import Iterator
from typing import NamedTuple

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


class Line(NamedTuple):
    in_loop: bool
    #: What starts afresh in the loops around it, such as ``loss``, or ``.batch`` of any object.
    passing: frozenset[str]


@functools.cache
def at_line(filename: str, line: int, called_in_loop: bool) -> Line:
    """In a function that is called in a loop, all of the body is in that loop."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return Line(False, frozenset())
    around = [node for node in ast.walk(tree) if _holds(node, line)]  # from the outside in
    scope = [tree, *(node for node in around if isinstance(node, _SCOPES))][-1]
    inside = around[around.index(scope) :] if scope in around else around
    loops = [node for node in inside if isinstance(node, _LOOPS)]
    if not loops and not called_in_loop:
        return Line(False, frozenset())
    outermost = scope if called_in_loop else loops[0]
    names = {name for node in ast.walk(outermost) for name in _set_anew(node)}
    # `for epoch in range(10)` says how long training lasts, so it must not start over.
    if isinstance(outermost, ast.For) and "range(" in ast.unparse(outermost.iter):
        names -= _names(outermost.target)
    attributes = {name[name.rindex(".") :] for name in names if "." in name}
    return Line(True, frozenset(names | attributes))


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)


def _set_anew(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.For | ast.AsyncFor):
        yield from _names(node.target)
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _names(target) - _mentioned(node.value)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        yield from _names(node.target) - _mentioned(node.value)


def _names(target: ast.expr) -> set[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return {name for element in target.elts for name in _names(element)}
    return {ast.unparse(target.value if isinstance(target, ast.Starred) else target)}


def _mentioned(value: ast.expr) -> set[str]:
    references = ast.Name | ast.Attribute | ast.Subscript
    return {ast.unparse(node) for node in ast.walk(value) if isinstance(node, references)}
