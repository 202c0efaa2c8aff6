"""Formulas over a GGUF's keys. A formula is a whole number, an atom or a `Term`.

Whatever is not understood is `UNKNOWN`, and a fact that rests on it is never held against a file.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

UNKNOWN = "?"
# The layer that a fact is about, and the position in an `Array`.
LAYER, POSITION = "i", "@"

FOLDS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: int(a / b) if b else UNKNOWN,
    "%": lambda a, b: a - b * int(a / b) if b else UNKNOWN,
    "<": lambda a, b: int(a < b),
    "==": lambda a, b: int(a == b),
    "|": operator.or_,
    "max": max,
    "min": min,
}
TESTS = {"<", "==", "not", "and", "or", "has", "has_list", "has_tensor", "is"}


@dataclass(frozen=True, eq=False)
class Term:
    """Equal terms are one object."""

    operation: str
    operands: tuple[Any, ...]


@dataclass(frozen=True)
class Array:
    """`item` is a formula in `POSITION`."""

    item: Any
    length: Any = UNKNOWN


@functools.cache
def intern(operation: str, *operands: Any) -> Term:
    return Term(operation, operands)


def is_formula(value: Any) -> bool:
    return isinstance(value, int | str | Term)


def is_a(value: Any, operation: str) -> bool:
    return isinstance(value, Term) and value.operation == operation


def is_test(value: Any) -> bool:
    return value in (0, 1) or (isinstance(value, Term) and value.operation in TESTS)


def truth(value: Any) -> Any:
    return value if is_test(value) else term("not", term("==", value, 0))


def term(operation: str, *operands: Any) -> Any:
    """The formula, in its simplest form."""
    operands = tuple(it if is_formula(it) else UNKNOWN for it in operands)
    if operation == "if":
        return choose(*operands)
    if operation in ("and", "or"):
        return connect(operation, operands)
    if operation == "not":
        (inner,) = operands
        if isinstance(inner, int) or inner == UNKNOWN:
            return inner if inner == UNKNOWN else int(not inner)
        if is_a(inner, "not") and is_test(inner.operands[0]):
            return inner.operands[0]
    if operation in FOLDS:
        left, right = operands
        if operation != "|" and UNKNOWN in operands:
            return UNKNOWN
        if isinstance(left, int) and isinstance(right, int):
            return FOLDS[operation](left, right)
        if operation == "==" and left == right and left in (LAYER, POSITION):
            return 1
        if operation == "==" and right == 0 and is_test(left):
            return term("not", left)
        if operation == "<" and left in (LAYER, POSITION) and right == 0:
            return 0
        if operation == "*" and 0 in operands:
            return 0
        if right == {"+": 0, "-": 0, "|": 0, "*": 1, "/": 1}.get(operation):
            return left
        if left == {"+": 0, "|": 0, "*": 1}.get(operation):
            return right
    return intern(operation, *operands)


def connect(operation: str, operands: tuple[Any, ...]) -> Any:
    neutral, parts = int(operation == "and"), {}
    for operand in map(truth, operands):
        parts |= dict.fromkeys(operand.operands if is_a(operand, operation) else [operand])
    parts.pop(neutral, None)
    if 1 - neutral in parts:
        return 1 - neutral
    return intern(operation, *parts) if len(parts) > 1 else next(iter(parts), neutral)


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    """Also of values that are no formulas. `None` is a variable that has no value yet."""
    if isinstance(condition, int):
        return then if condition else otherwise
    if then == otherwise or None in (then, otherwise):
        return otherwise if then is None else then
    if isinstance(then, Array) and isinstance(otherwise, Array):
        item = choose(condition, then.item, otherwise.item)
        return Array(item, choose(condition, then.length, otherwise.length))
    if condition == UNKNOWN or not all(map(is_formula, (condition, then, otherwise))):
        return UNKNOWN
    if is_a(condition, "not"):
        return choose(condition.operands[0], otherwise, then)
    if is_test(then) and otherwise in (0, 1):
        return term("or", term("not", condition), then) if otherwise else both(condition, then)
    if is_test(otherwise) and then in (0, 1):
        return term("or", condition, otherwise) if then else both(term("not", condition), otherwise)
    return intern("if", condition, then, otherwise)


def both(*conditions: Any) -> Any:
    return term("and", *conditions)


@functools.cache
def substitute(formula: Any, atom: str, value: Any) -> Any:
    if not isinstance(formula, Term):
        return value if formula == atom else formula
    if formula.operation == "most" and atom == LAYER:
        return formula
    return term(formula.operation, *(substitute(it, atom, value) for it in formula.operands))


def has_flag(flags: Any, flag: int) -> Any:
    if isinstance(flags, int):
        return int(bool(flags & flag))
    if is_a(flags, "|"):
        return term("or", *(has_flag(it, flag) for it in flags.operands))
    if is_a(flags, "if"):
        condition, then, otherwise = flags.operands
        return choose(condition, has_flag(then, flag), has_flag(otherwise, flag))
    return (flags if flag == 1 else 0) if is_test(flags) else UNKNOWN
