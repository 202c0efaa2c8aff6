"""Follows C++ statements with formulas in place of values, through both sides of each branch."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from source import Source, children, declared, parameters, text
from terms import LAYER, POSITION, UNKNOWN, Array, Term, both, choose, is_formula, substitute, term
from tree_sitter import Node

# Whether statements still run, after a `continue` or a `return`, and what is being returned.
LIVE, RESULT = "live", "result"
LOOPS = ("for_statement", "for_range_loop", "while_statement")


@dataclass(frozen=True)
class Closure:
    node: Node


def jumps(node: Node) -> set[str]:
    """The kinds of statement by which control leaves `node`."""
    if node.type in ("return_statement", "break_statement", "continue_statement"):
        return {node.type}
    found = set().union(*map(jumps, node.named_children))
    if node.type in LOOPS:
        return found & {"return_statement"}
    caught = {"switch_statement": {"break_statement"}, "lambda_expression": found}
    return found - caught.get(node.type, set())


class Walk:
    def __init__(self, source: Source, owner: str) -> None:
        self.source, self.owner = source, owner
        self.state: dict[str, Any] = {LIVE: 1}
        # Where each local name has its value in `state`.
        self.locals: dict[str, str] = {}
        # The conditions of the branches that lead here.
        self.path: list[Any] = []
        # The end of the outermost loop, whose variable is `LAYER`.
        self.layers: Any = None
        self.in_hparams = self.is_rehearsal = self.has_thrown = False
        self.slots = 0
        # A variable that held each term, as a name for it.
        self.labels: dict[Term, str] = {}

    def value(self, node: Node) -> Any:
        raise NotImplementedError

    def number(self, node: Node) -> Any:
        raise NotImplementedError

    def demand(self, condition: Any) -> None:
        raise NotImplementedError

    def reached(self) -> Any:
        return both(*self.path, self.state[LIVE])

    def slot(self, node: Node) -> str:
        name = re.sub(r"\s|^this->", "", text(node))
        return self.locals.get(name) or (f"hparams.{name}" if self.in_hparams else name)

    def assign(self, target: Node, value: Any) -> None:
        if target.type != "subscript_expression":
            return self.store(self.slot(target), value)
        array = target.child_by_field_name("argument")
        index = self.value(children(target.child_by_field_name("indices"))[0])
        old = self.value(array)
        if isinstance(old, Array):
            is_sure = self.layers is None or index == LAYER
            here = term("==", POSITION, index) if is_sure else UNKNOWN
            item = choose(here, value if is_formula(value) else UNKNOWN, old.item)
            self.store(self.slot(array), Array(item, old.length))

    def store(self, slot: str, value: Any) -> None:
        if isinstance(value, Term) and slot not in (LIVE, RESULT):
            self.labels.setdefault(value, re.findall(r"\w+", slot.split("#")[0])[-1])
        old = self.state.get(slot, None if slot == RESULT else UNKNOWN)
        self.state[slot] = choose(self.state[LIVE], value, old)

    def declare(self, declarator: Node, value: Any, alias: str | None = None) -> None:
        name = text(declared(declarator))
        self.slots += 1
        self.locals[name] = alias or f"{name}#{self.slots}"
        # These two always mean the same object. Another name, such as `layer`, now means a new one.
        if name not in ("ml", "hparams"):
            self.state = {k: v for k, v in self.state.items() if not k.startswith(f"{name}.")}
        if not alias:
            self.state[self.locals[name]] = value
            if isinstance(value, Term):
                self.labels.setdefault(value, name)

    def alias(self, declarator: Node, initial: Node | None) -> str | None:
        """The variable that `declarator` is a reference to."""
        is_reference = declarator.type == "reference_declarator" and initial is not None
        return self.slot(initial) if is_reference and self.slot(initial) in self.state else None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer, first = dict(self.locals), self.slots
        yield
        self.locals = outer
        for slot in [it for it in self.state if int(it.partition("#")[2] or 0) > first]:
            del self.state[slot]

    def branch(self, condition: Any, then: Any, otherwise: Any) -> Any:
        """Calls both, each under its condition, and joins their states and results."""
        if isinstance(condition, int):
            return then() if condition else otherwise()
        start, sides = self.state, []
        for guard, side in ((condition, then), (term("not", condition), otherwise)):
            self.state = dict(start)
            self.path.append(guard)
            result = side()
            self.path.pop()
            sides += [] if self.has_thrown else [(self.state, result)]
            self.has_thrown = False
        if len(sides) < 2:
            self.has_thrown = not sides
            self.state, result = sides[0] if sides else (start, UNKNOWN)
            return result
        (one, first), (other, second) = sides
        self.state = {}
        for slot in one | other:
            absent = None if slot == RESULT else UNKNOWN
            self.state[slot] = choose(condition, one.get(slot, absent), other.get(slot, absent))
        return choose(condition, first, second)

    def run(self, node: Node | None) -> None:
        if node is None or self.has_thrown or self.state[LIVE] == 0:
            return
        field = node.child_by_field_name
        match node.type:
            case "compound_statement" | "else_clause":
                with self.scope():
                    for statement in children(node):
                        self.run(statement)
            case "expression_statement":
                for expression in children(node):
                    self.value(expression)
            case "declaration":
                for declarator in node.children_by_field_name("declarator"):
                    self.define(text(field("type")), declarator)
            case "if_statement":
                then, otherwise = field("consequence"), field("alternative")
                condition = self.number(field("condition"))
                self.branch(condition, lambda: self.run(then), lambda: self.run(otherwise))
            case "throw_statement":
                self.throw()
            case "return_statement":
                self.store(RESULT, self.value(children(node)[0]) if children(node) else UNKNOWN)
                self.state[LIVE] = 0
            case "continue_statement" | "break_statement":
                self.state[LIVE] = 0
            case "switch_statement":
                for case in children(field("body")):
                    label = case.child_by_field_name("value")
                    self.unfollowed([it for it in children(case) if it != label], node)
            case kind if kind in LOOPS:
                with self.scope():
                    self.loop(node)
            case "using_declaration" | "alias_declaration" | "static_assert_declaration":
                pass
            case _:
                raise SyntaxError(f"{node.type}: {text(node)[:200]}")

    def throw(self) -> None:
        self.demand(0)
        self.has_thrown = self.state[LIVE] == 1
        self.state[LIVE] = self.state[LIVE] if self.has_thrown else 0

    def define(self, type_name: str, declarator: Node) -> None:
        initial = declarator.child_by_field_name("value")
        value = self.value(initial) if initial and initial.type != "argument_list" else UNKNOWN
        if re.match(r"std::(array|vector)", type_name) and not isinstance(value, Array):
            value = Array(UNKNOWN)
        if initial:
            declarator = declarator.child_by_field_name("declarator")
        is_float = type_name in ("float", "double")
        self.declare(declarator, UNKNOWN if is_float else value, self.alias(declarator, initial))

    def loop(self, node: Node) -> None:
        field = node.child_by_field_name
        head = text(node)[: field("body").start_byte - node.start_byte]
        counted = re.match(r"for ?\(\w+ (\w+) = [^;,]+; \1 < [^;&|]+; (\+\+\1|\1\+\+)\)", head)
        leaves = jumps(field("body")) - {"continue_statement"}
        if not counted or leaves or self.layers is not None:
            self.run(field("initializer"))
            if field("declarator"):
                self.declare(field("declarator"), UNKNOWN)
            return self.unfollowed([field("body"), *filter(None, [field("update")])], node)
        counter = field("initializer").child_by_field_name("declarator")
        start = self.value(counter.child_by_field_name("value"))
        end = self.value(field("condition").child_by_field_name("right"))
        if UNKNOWN in (start, end):
            self.declare(counter, UNKNOWN)
            return self.unfollowed([field("body")], node)
        self.declare(counter, LAYER)

        # Another round may have changed anything but this round's own item of an array.
        def forget(old: Any) -> Any:
            if not isinstance(old, Array):
                return UNKNOWN
            return Array(choose(term("==", POSITION, LAYER), old.item, UNKNOWN), old.length)

        before, self.layers = self.state, end
        self.path.append(term("not", term("<", LAYER, start)))
        changed = self.rounds([field("body")], forget)
        self.path.pop()
        after, self.state, self.layers = self.state, dict(before), None
        inside = both(term("not", term("<", POSITION, start)), term("<", POSITION, end))
        for slot in changed:
            old, new = before.get(slot), after.get(slot)
            self.state[slot] = UNKNOWN
            if isinstance(old, Array) and isinstance(new, Array):
                item = substitute(new.item, LAYER, POSITION)
                item = UNKNOWN if item == UNKNOWN else choose(inside, item, old.item)
                self.state[slot] = choose(before[LIVE], Array(item, old.length), old)

    def unfollowed(self, statements: list[Node], whole: Node) -> None:
        """Statements that run any number of times, or never."""

        def forget(old: Any) -> Any:
            return Array(UNKNOWN) if isinstance(old, Array) else UNKNOWN

        before = self.state
        self.path.append(UNKNOWN)
        changed = self.rounds(statements, forget)
        self.path.pop()
        self.state = before | {slot: forget(before.get(slot)) for slot in changed}
        if jumps(whole):
            self.state[LIVE] = both(before[LIVE], UNKNOWN)

    def rounds(self, statements: list[Node], forget: Any) -> list[str]:
        """Runs a loop's body once, knowing nothing of the variables that it changes."""
        before, changed, was_rehearsal = self.state, [], self.is_rehearsal

        def attempt() -> list[str]:
            start = before | {slot: forget(before.get(slot)) for slot in changed} | {LIVE: 1}
            self.state = dict(start)
            self.path.append(before[LIVE])
            with self.scope():
                for statement in statements:
                    (self.value if statement.type.endswith("expression") else self.run)(statement)
            self.path.pop()
            self.has_thrown = False
            spared = (LIVE, *changed)
            return [it for it in self.state if it not in spared and self.state[it] != start.get(it)]

        self.is_rehearsal = True
        while more := attempt():
            changed += more
        self.is_rehearsal = was_rehearsal
        attempt()
        return changed

    def enter(self, function: Node, arguments: list[Node], owner: str | None = None) -> Any:
        """The result of a call. A lambda has no `owner`, and sees its caller's variables."""
        given = [(self.value(argument), argument) for argument in arguments]
        name = text(declared(function.child_by_field_name("declarator") or function))
        prototype = self.source.prototypes.get((owner, name.rpartition("::")[2]), function)
        pairs = list(zip(parameters(function), parameters(prototype), strict=True))
        for _, stated in pairs[len(given) :]:
            given.append((self.value(stated.child_by_field_name("default_value")), None))
        declarators = [parameter.child_by_field_name("declarator") for parameter, _ in pairs]
        bound = [
            (declarator, value, self.alias(declarator, argument))
            for declarator, (value, argument) in zip(declarators, given, strict=True)
            if declarator and "abstract" not in declarator.type
        ]
        live, result, in_hparams = self.state[LIVE], self.state.pop(RESULT, None), self.in_hparams
        before = dict(self.state)
        with self.scope():
            if owner is not None:
                self.locals, self.in_hparams = {}, owner == "llama_hparams"
            for declaration in bound:
                self.declare(*declaration)
            self.path.append(live)
            self.state[LIVE] = 1
            self.run(function.child_by_field_name("body"))
            self.path.pop()
        returned = self.state.pop(RESULT, None)
        self.state = {
            slot: choose(live, value, before.get(slot, UNKNOWN))
            for slot, value in self.state.items()
        }
        self.state |= {LIVE: live} | ({} if result is None else {RESULT: result})
        self.in_hparams, self.has_thrown = in_hparams, self.has_thrown and live == 1
        return UNKNOWN if returned is None else returned
