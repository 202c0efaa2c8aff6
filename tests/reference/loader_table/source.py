"""An index of llama.cpp's source: functions, default values, constants and names."""

import re
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_cpp.language()))
FILES = ["llama-hparams.cpp", "llama-model.cpp", "llama-hparams.h", "llama-model.h"]


def text(node: Node) -> str:
    return node.text.decode()


def children(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def declared(node: Node) -> Node:
    """The name in a declarator, without pointers, references and parameters."""
    while node.type.endswith("declarator") and children(node):
        node = node.child_by_field_name("declarator") or children(node)[0]
    return node


def parameters(function: Node) -> list[Node]:
    node = function.child_by_field_name("declarator")
    while node and not node.child_by_field_name("parameters"):
        node = node.child_by_field_name("declarator") or children(node)[0]
    return children(node.child_by_field_name("parameters")) if node else []


class Source:
    def __init__(self, root: Path) -> None:
        def read(name: str) -> str:
            return (root / "src" / name).read_text()

        # By class and name. Functions outside a class have the class "".
        self.functions: dict[tuple[str, str], Node] = {}
        self.prototypes: dict[tuple[str, str], Node] = {}
        self.fields: dict[str, dict[str, Node]] = {}
        self.bases: dict[str, str] = {}

        table = re.findall(r'\{\s*(LLM_\w+),\s*"([^"]*)"\s*\}', read("llama-arch.cpp"))
        self.names = {symbol: name.replace("%s", "").replace("%d", "#") for symbol, name in table}
        classes = r"((?:case LLM_ARCH_\w+:\s*)+)return new (\w+)"
        self.architectures = {
            self.names[symbol]: (symbol, owner)
            for cases, owner in re.findall(classes, read("llama-model.cpp"))
            for symbol in re.findall(r"LLM_ARCH_\w+", cases)
        }
        recurrent = re.search(r"bool llm_arch_is_recurrent.*?true", read("llama-arch.cpp"), re.S)
        self.recurrent = re.findall(r"LLM_ARCH_\w+", recurrent[0])
        headers = ["llama-arch.h", "llama-hparams.h", "llama-model.h", "llama-model-loader.h"]
        self.constants = constants("".join(map(read, [*headers, "../include/llama.h"])))
        # Whether a tensor was asked for before is nothing to a file.
        self.constants["TENSOR_DUPLICATED"] = 0

        macro = re.search(r"#define LLAMA_LOAD_LOCALS((?:.*\\\n)+.*)", read("llama-model.h"))[1]
        macro = macro.replace("\\\n", "\n")
        for path in [*(root / "src" / name for name in FILES), *sorted(root.glob("src/models/*"))]:
            code = path.read_text().replace("LLAMA_LOAD_LOCALS;", macro)
            # The grammar takes an empty default argument for a mistake.
            self.add(PARSER.parse(code.replace("= {})", "= 0)").encode()).root_node, "")

    def add(self, scope: Node, owner: str) -> None:
        for node in children(scope):
            declarator, body = map(node.child_by_field_name, ("declarator", "body"))
            if node.type == "function_definition":
                qualifier, _, name = text(declared(declarator)).rpartition("::")
                self.functions[qualifier or owner, name] = node
            elif node.type == "field_declaration" and declarator:
                name = text(declared(declarator))
                if "(" in text(declarator):
                    self.prototypes[owner, name] = node
                else:
                    self.fields.setdefault(owner, {})[name] = node
            elif node.type == "struct_specifier" and body and not owner:
                name = text(node.child_by_field_name("name"))
                for base in (it for it in node.children if it.type == "base_class_clause"):
                    self.bases[name] = text(children(base)[-1])
                self.add(body, name)
            elif node.type in ("namespace_definition", "template_declaration"):
                self.add(body or node, owner)

    def lineage(self, owner: str) -> Iterator[str]:
        """The scopes in which a member of `owner` finds a name."""
        while owner:
            yield owner
            owner = self.bases.get(owner, "")
        yield ""


def constants(code: str) -> dict[str, int]:
    code = re.sub(r"//.*", "", code)
    found = {name: int(value) for name, value in re.findall(r"#define (\w+) +(\d+)\s", code)}
    found |= {name: 1 << int(bit) for name, bit in re.findall(r"(TENSOR_\w+) += 1 << (\d+)", code)}
    for body in re.findall(r"\benum\s+\w+[^{;(]*\{([^}]*)\}", code):
        number = -1
        for name, stated in re.findall(r"(\w+)\s*(?:=\s*([^,]+?))?\s*(?:,|\Z)", body):
            if stated and not re.fullmatch(r"-?\d+", stated):
                break
            found[name] = number = int(stated) if stated else number + 1
    return found
