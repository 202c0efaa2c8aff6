"""What one architecture's loader asks of a file: keys, tensors and rules among the settings."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from source import Source, children, text
from terms import (
    LAYER,
    POSITION,
    UNKNOWN,
    Array,
    both,
    choose,
    has_flag,
    is_formula,
    substitute,
    term,
)
from tree_sitter import Node
from walk import Closure, Walk

# Calls that change no variable that a shape or a condition is made of.
HARMLESS = re.compile(
    r"LLAMA_LOG_|GGML_UNUSED|format|prec_policy|arch_name|ml\.ftype_name|type_name|gguf_|"
    r"std::(sqrt|isfinite|to_string|find|any_of|string)|(sqrtf|powf|log|float|exp)$|llama_\w+_name|"
    r"llama_model_rope_type|llm_ffn_op_type_from_string|llama_rope_section_order_from_string|"
    r".*\.(begin|end|find|rfind|data|count|test|at|front|back)$"
)
ANY_NAME = "*"
READERS = {"get_key": "one", "get_arr": "list", "get_key_or_arr": "each", "get_arr_n": "count"}


@dataclass(frozen=True)
class TensorName:
    """`#` in the pattern stands for `layer`. A second `#` is any number."""

    pattern: str
    layer: Any


class Facts(Walk):
    def __init__(self, source: Source, architecture: str) -> None:
        symbol, owner = source.architectures[architecture]
        super().__init__(source, owner)
        self.symbol = symbol
        self.found: list[tuple[Any, ...]] = []
        self.unread: set[str] = set()
        self.state |= {"arch": source.constants[symbol], "ml.load_mtp": 0}
        for name, field in source.fields["llama_hparams"].items():
            self.state[f"hparams.{name}"] = self.default(field, 0)
        for scope in source.lineage(owner):
            for name, field in source.fields.get(scope, {}).items():
                if name not in source.constants:
                    self.state.setdefault(name, self.default(field, UNKNOWN))
        for method in ("load_hparams", "load_arch_tensors", "post_arch_tensors"):
            scope = next(it for it in source.lineage(owner) if (it, method) in source.functions)
            self.run(source.functions[scope, method].child_by_field_name("body"))
            assert not self.has_thrown, f"{architecture} never loads"
            self.state["live"] = 1

    def default(self, field: Node, unstated: Any) -> Any:
        stated = field.child_by_field_name("default_value")
        type_name = text(field.child_by_field_name("type"))
        if type_name.startswith("std::array"):
            return Array(UNKNOWN if stated and children(stated) else unstated)
        if type_name.startswith("std::vector"):
            return Array(UNKNOWN, 0)
        if not re.fullmatch(r"u?int\w*|bool|size_t|(enum )?llama_\w+_type", type_name):
            return UNKNOWN
        return self.value(stated) if stated else unstated

    def record(self, kind: str, *fields: Any) -> None:
        if not self.is_rehearsal and self.reached() != 0:
            fields = tuple(it if is_formula(it) else UNKNOWN for it in fields)
            layers = 1 if self.layers is None else self.layers
            self.found.append((kind, layers, self.reached(), *fields))

    def demand(self, condition: Any) -> None:
        # The accessors only guard their own indexes.
        if not self.in_hparams:
            self.record("rule", term("and", condition))

    def value(self, node: Node) -> Any:
        field = node.child_by_field_name
        match node.type:
            case "number_literal":
                whole = re.fullmatch(r"(-?\d+)[uUlL]*", text(node))
                return int(whole[1]) if whole else UNKNOWN
            case "true" | "false" | "null" | "nullptr":
                return int(node.type == "true")
            case "string_literal":
                return (text(node)[1:-1],)
            case "identifier" | "qualified_identifier" | "field_expression":
                return self.variable(node)
            case "parenthesized_expression" | "condition_clause":
                return self.value(children(node)[-1])
            case "cast_expression":
                return cast(text(field("type")), self.value(field("value")))
            case "initializer_list":
                return [self.value(item) for item in children(node)]
            case "lambda_expression":
                return Closure(node)
            case "subscript_expression":
                array = self.value(field("argument"))
                index = self.value(children(field("indices"))[0])
                if text(field("argument")).endswith("->ne") and isinstance(array, TensorName):
                    return term("axis", array.pattern, array.layer, index)
                is_known = isinstance(array, Array) and is_formula(index)
                return substitute(array.item, POSITION, index) if is_known else UNKNOWN
            case "unary_expression":
                inner = self.number(field("argument"))
                signs = {"!": term("not", inner), "-": term("-", 0, inner)}
                return signs.get(text(field("operator")), UNKNOWN)
            case "conditional_expression":
                sides = [partial(self.value, field(it)) for it in ("consequence", "alternative")]
                return self.branch(self.number(field("condition")), *sides)
            case "binary_expression":
                return self.binary(text(field("operator")), field("left"), field("right"))
            case "assignment_expression":
                sign, target, given = text(field("operator"))[:-1], field("left"), field("right")
                value = self.binary(sign, target, given) if sign else self.value(given)
                self.assign(target, value)
                return value
            case "update_expression":
                self.assign(field("argument"), UNKNOWN)
            case "call_expression":
                return self.call(field("function"), children(field("arguments")))
            case _:
                assert "create_tensor" not in text(node), text(node)
        return UNKNOWN

    def number(self, node: Node) -> Any:
        """A pointer to a tensor counts as whether the file has that tensor."""
        value = self.value(node)
        if isinstance(value, TensorName):
            return term("has_tensor", value.pattern, value.layer)
        return value if is_formula(value) else UNKNOWN

    def variable(self, node: Node) -> Any:
        name = text(node).removeprefix("llama_model_loader::")
        if self.slot(node) in self.state:
            return self.state[self.slot(node)]
        if node.type == "field_expression":
            whole = self.value(node.child_by_field_name("argument"))
            member = text(node.child_by_field_name("field"))
            if isinstance(whole, list) and member in ("trunk", "mtp"):
                return whole[member == "mtp"]
            return (
                whole if isinstance(whole, TensorName) and member in ("ne", "tensor") else UNKNOWN
            )
        if name.startswith(("LLM_KV_", "LLM_TENSOR_")):
            return (self.source.names[name],)
        return self.source.constants.get(name, UNKNOWN)

    def binary(self, sign: str, first: Node, second: Node) -> Any:
        left = self.number(first)
        if sign == "&&":
            return both(left, self.branch(left, lambda: self.number(second), lambda: None) or 0)
        if sign == "||":
            right = self.branch(left, lambda: None, lambda: self.number(second))
            return term("or", left, right or 0)
        right = self.number(second)
        if sign == "&":
            is_flag = isinstance(right, int) and right.bit_count() == 1
            return choose(has_flag(left, right), right, 0) if is_flag else UNKNOWN
        if sign in (">", "<="):
            left, right = right, left
        if sign in ("<=", ">=", "!="):
            return term("not", term("==" if sign == "!=" else "<", left, right))
        known = ("+", "-", "*", "/", "%", "|", "==", "<", ">")
        return term(sign.replace(">", "<"), left, right) if sign in known else UNKNOWN

    def call(self, function: Node, arguments: list[Node]) -> Any:
        name = re.sub(r"\s|^this->", "", text(function)).replace("->", ".")
        subject, _, method = name.rpartition(".")
        if name in self.locals and isinstance(closure := self.value(function), Closure):
            return self.enter(closure.node, arguments)
        if subject == "ml" and method in READERS:
            return self.read_key(READERS[method], arguments)
        if (result := self.builtin(name, function, arguments)) is not None:
            return result
        scope, _, method = method.rpartition("::")
        owner = "llama_hparams" if subject == "hparams" or self.in_hparams else scope or self.owner
        for scope in self.source.lineage(owner) if subject in ("", "hparams") else ():
            if (scope, method) in self.source.functions and not HARMLESS.match(name):
                return self.enter(self.source.functions[scope, method], arguments, scope)
        for argument in arguments:
            self.value(argument)
        if not HARMLESS.match(name):
            self.unread.add(name)
            for node in (function, *arguments) if subject else arguments:
                self.forget(node, is_subject=node == function)
        return UNKNOWN

    def forget(self, node: Node, is_subject: bool) -> None:
        """An unknown function may change its object, or what it has an iterator or address of."""
        if is_subject or node.type == "pointer_expression":
            target = node.child_by_field_name("argument")
        elif text(node).endswith(".begin()"):
            target = node.child_by_field_name("function").child_by_field_name("argument")
        else:
            return
        self.assign(target, Array(UNKNOWN) if isinstance(self.value(target), Array) else UNKNOWN)

    def builtin(self, name: str, function: Node, arguments: list[Node]) -> Any:
        def given(index: int, default: Any = UNKNOWN) -> Any:
            return self.value(arguments[index]) if index < len(arguments) else default

        match name:
            case "tn":
                parts = [given(index) for index in range(len(arguments))]
                words = [it[0] for it in parts if isinstance(it, tuple)]
                numbers = parts[len(words) :]
                if not isinstance(parts[0], tuple):
                    return TensorName(ANY_NAME, UNKNOWN)
                layer = numbers[0] if "#" in words[0] else 0
                return TensorName(".".join(words), layer)
            case "create_tensor":
                return self.ask_for_tensor(given(0), given(1), given(2))
            case "ml.get_weight" | "ml.get_tensor_meta":
                tensor = given(0)
                return TensorName(tensor[0], 0) if isinstance(tensor, tuple) else tensor
            case "GGML_ASSERT":
                condition = arguments[0]
                if re.search(r'&&\s*"', text(condition)):
                    condition = condition.child_by_field_name("left")
                self.demand(self.number(condition))
            case "GGML_ABORT":
                self.throw()
            case "std::fill" | "std::iota" if text(arguments[1]).endswith(".end()"):
                array = arguments[1].child_by_field_name("function").child_by_field_name("argument")
                item = term("+", POSITION if name == "std::iota" else 0, given(2))
                is_whole = text(arguments[0]).endswith(".begin()")
                self.assign(array, Array(item if is_whole else UNKNOWN))
            case "std::max" | "std::min":
                return term(name[5:], given(0), given(1))
            case "llm_arch_is_recurrent":
                return int(self.symbol in self.source.recurrent)
            case "ml.get_arch":
                return self.state["arch"]
            case "vocab.n_tokens":
                return "vocabulary"
            case "vocab.n_token_types":
                return term("or_else", "tokenizer.ggml.token_type_count", 0)
            case "hparams.n_expert_used_max":
                item = self.state["hparams.n_expert_used_arr"].item
                layers = self.state["hparams.n_layer_all"]
                return term("most", layers, substitute(item, POSITION, LAYER))
            case "llama_rope_scaling_type_from_string":
                kind = self.source.constants["LLAMA_ROPE_SCALING_TYPE_LINEAR"]
                for word in ("none", "yarn", "longrope"):
                    number = self.source.constants[f"LLAMA_ROPE_SCALING_TYPE_{word.upper()}"]
                    kind = choose(term("is", ".rope.scaling.type", word), number, kind)
                return kind
            case "load_hparams_hadamard":
                pass
            case _ if whole := re.fullmatch(r"static_cast<(.*)>|(u?int\w*|size_t)", name):
                return cast(whole[1] or whole[2], given(0))
            case _ if name.endswith((".str", ".c_str")):
                return self.value(function.child_by_field_name("argument"))
            case _ if name.endswith((".size", ".empty")):
                array = self.value(function.child_by_field_name("argument"))
                length = array.length if isinstance(array, Array) else UNKNOWN
                return length if name.endswith(".size") else term("==", length, 0)
            case _:
                return None
        return UNKNOWN

    def ask_for_tensor(self, name: Any, shape: Any, flags: Any) -> Any:
        assert isinstance(name, TensorName), "a tensor has a name that is not understood"

        def flag(word: str) -> Any:
            return has_flag(flags, self.source.constants[f"TENSOR_{word}"])

        shape = shape if isinstance(shape, list) else [UNKNOWN] * 4
        kind = {0: "tensor", 1: "reshaped"}[flag("ALLOW_RESHAPE") != 0]
        self.record(kind, name.pattern, name.layer, term("not", flag("NOT_REQUIRED")), *shape)
        return both(term("has_tensor", name.pattern, name.layer), term("not", flag("SKIP")))

    def read_key(self, form: str, arguments: list[Node]) -> Any:
        key, target, *rest = arguments
        name, old, rest = self.value(key), self.value(target), [self.value(it) for it in rest]
        if not isinstance(name, tuple):
            self.assign(target, Array(UNKNOWN) if isinstance(old, Array) else UNKNOWN)
            return UNKNOWN
        key, is_array = name[0], isinstance(old, Array)
        # One overload reads a single number, and passes over an array.
        is_flag = len(arguments) == 3 and arguments[2].type in ("true", "false")
        if form == "each" and not is_array and (is_flag or not rest):
            form = "one_if"
        length = [rest.pop(0)] if form == "each" else []
        required = rest[0] if rest else 1
        self.record("key", key, {"count": "list"}.get(form, form), required, *length)
        found = term("has_list" if form == "list" else "has", key)
        if form == "one_if":
            found = both(found, term("not", term("has_list", key)))
            new = choose(found, key, old)
        elif form == "one":
            new = key if required == 1 else term("or_else", key, old)
        elif form == "count":
            new = choose(found, term("length", key), old)
        elif not is_array:
            new = UNKNOWN
        else:
            end = length[0] if length else term("length", key)
            is_whole = end == self.state["hparams.n_layer_all"]
            inside = both(found if length else 1, 1 if is_whole else term("<", POSITION, end))
            item = choose(inside, term("item", key, POSITION), old.item)
            new = Array(item, choose(found, end, old.length) if old.length == 0 else UNKNOWN)
        self.assign(target, new)
        return found


def cast(type_name: str, value: Any) -> Any:
    wraps = isinstance(value, int) and value < 0 and type_name.startswith(("u", "size_t"))
    return UNKNOWN if wraps or type_name in ("float", "double") else value
