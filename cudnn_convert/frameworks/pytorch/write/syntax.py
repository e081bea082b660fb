"""Python as text, in the form that `ruff format` leaves alone."""

from __future__ import annotations

import ast
import builtins
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LINE_LENGTH = 88
INDENT = "    "

ATOM = 9
UNARY = 8
_PRECEDENCE = {"*": 7, "/": 7, "//": 7, "%": 7, "@": 7, "+": 6, "-": 6, "&": 5, "^": 4, "|": 3}
_COMPARISON = 2


class Code(NamedTuple):
    """An expression."""

    text: str
    precedence: int = ATOM

    def __str__(self) -> str:
        return self.text

    @property
    def operand(self) -> str:
        """In brackets if a dot or an index could not follow it otherwise."""
        return self.text if self.precedence == ATOM else f"({self.text})"

    def method(self, name: str, *arguments: object, **keywords: object) -> Code:
        return call(f"{self.operand}.{name}", *arguments, **keywords)

    def at(self, *indices: object) -> Code:
        return Code(f"{self.operand}[{', '.join(map(str, indices))}]")

    def size(self, axis: int) -> Code:
        return Code(f"{self.operand}.shape[{axis}]")


def call(function: str, *arguments: object, **keywords: object) -> Code:
    """Arguments that are no `Code` are literals. Keywords that are None are left out."""
    texts = [literal(argument).text for argument in arguments]
    texts += [f"{key}={literal(value)}" for key, value in keywords.items() if value is not None]
    return Code(f"{function}({', '.join(texts)})")


def binary(left: object, operator: str, right: object) -> Code:
    first, second = literal(left), literal(right)
    level = _PRECEDENCE.get(operator, _COMPARISON)
    needs_brackets = first.precedence < level or first.precedence == level == _COMPARISON
    before = first.operand if needs_brackets else first.text
    after = second.operand if second.precedence <= level else second.text
    return Code(f"{before} {operator} {after}", level)


def unary(operator: str, operand: Code) -> Code:
    return Code(operator + operand.operand, UNARY)


def literal(value: object) -> Code:
    """Any JSON-like value, with `Code` anywhere inside it."""
    if isinstance(value, Code):
        return value
    if isinstance(value, list):
        return Code(f"[{_items(value)}]")
    if isinstance(value, tuple):
        return Code(f"({_items(value)}{',' if len(value) == 1 else ''})")
    if isinstance(value, Mapping):
        pairs = (f"{literal(str(key))}: {literal(item)}" for key, item in value.items())
        return Code(f"{{{', '.join(pairs)}}}")
    if value is None or value is ... or isinstance(value, bool):
        return Code("..." if value is ... else repr(value))
    if isinstance(value, int | float):
        finite = isinstance(value, int) or math.isfinite(value)
        text = repr(value).replace("e+", "e") if finite else str(value).replace("inf", "torch.inf")
        return Code(text.replace("nan", "torch.nan"), UNARY if text.startswith("-") else ATOM)
    # `ascii` is `repr` for ASCII output. Quotes are escaped by number, so none needs a choice.
    characters = (f"\\x{ord(c):02x}" if c in "'\"" else ascii(c)[1:-1] for c in str(value))
    return Code(f'"{"".join(characters)}"')


def identifier(text: str, fallback: str, longest: int = 32) -> str:
    """A harmless ASCII name that resembles the end of the text."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    if len(name) > longest:
        # Whole words go first, as long as a word is left.
        shorter = re.search(r"_([A-Za-z].*)", name[-longest - 1 :])
        name = shorter[1] if shorter else name[-longest:].strip("_")
    if not name or name[0].isdigit():
        name = f"{fallback}_{name[len(fallback) + 1 - longest :]}".rstrip("_")
    return f"{name}_" if keyword.iskeyword(name) else name


RESERVED = frozenset(dir(builtins)) | {"self", "torch", "nn", "F", "Tensor", "Path", "load_file"}
"""Names that a variable or a class must not hide."""


def statement_lines(prefix: str, expression: str, depth: int) -> list[str]:
    """`prefix` and the expression on one line or, if that is too long, with an item on each."""
    return _wrapped(INDENT * depth, prefix, expression, "")


def definition_lines(name: str, parameters: list[str], result: str, depth: int) -> list[str]:
    indent = INDENT * depth
    line = f"{indent}def {name}({', '.join(parameters)}) -> {result}:"
    if len(line) <= LINE_LENGTH:
        return [line]
    each = [f"{indent}{INDENT}{parameter}," for parameter in parameters]
    return [f"{indent}def {name}(", *each, f"{indent}) -> {result}:"]


def _items(values: Iterable[object]) -> str:
    return ", ".join(literal(value).text for value in values)


def _wrapped(indent: str, prefix: str, text: str, suffix: str) -> list[str]:
    line = f"{indent}{prefix}{text}{suffix}"
    if len(line) <= LINE_LENGTH:
        return [line]
    node = ast.parse(text, mode="eval").body

    def source(part: ast.expr | None) -> str:
        assert part
        return text[part.col_offset : part.end_col_offset]

    items: list[tuple[str, str]]
    if isinstance(node, ast.Call):
        opening, closing = f"{text[: text.index('(', node.func.end_col_offset)]}(", ")"
        items = [("", source(argument)) for argument in node.args]
        items += [(f"{word.arg}=", source(word.value)) for word in node.keywords]
    elif isinstance(node, ast.List | ast.Tuple):
        opening, closing = "[]" if isinstance(node, ast.List) else "()"
        items = [("", source(item)) for item in node.elts]
    elif isinstance(node, ast.Dict):
        opening, closing = "{}"
        items = [(f"{source(k)}: ", source(v)) for k, v in zip(node.keys, node.values, strict=True)]
    else:
        return [line]
    if not items:
        return [line]
    inner = [row for label, item in items for row in _wrapped(indent + INDENT, label, item, ",")]
    return [f"{indent}{prefix}{opening}", *inner, f"{indent}{closing}{suffix}"]
