"""Writes the table of transformers' config fields that the families are checked against.

    python tests/reference/config_fields.py

For each `model_type` that a family names, the table has the class's fields with their defaults,
and the other names that it takes for them. A class that has no `model_type` of its own is named
by its place in another's, as in `qwen3_omni_moe.thinker_config`.
"""

import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers

FAMILIES = Path(__file__).resolve().parents[2] / "crates/weighbridge/src/families"
TABLE = FAMILIES / "transformers.json"
# A base that no class has, to tell a class's own from the one that it is given.
PROBE = 12345.0


def undeclared_fields(config_class: Any) -> dict[str, Any]:
    """Those that the class takes from its keyword arguments, or that its model looks for."""
    path = Path(inspect.getfile(config_class).replace("configuration_", "modeling_"))
    model = path.read_text() if path.exists() else ""
    sought = re.findall(r'(?:get|has)attr\(\s*(?:self\.)?config, "([a-z]\w*)"', model)
    fields: dict[str, Any] = dict.fromkeys(sought)
    for node in ast.walk(ast.parse(inspect.getsource(config_class))):
        match node:
            case ast.Call(ast.Attribute(ast.Name("kwargs")), [ast.Constant(str(name)), default]):
                fields[name] = default.value if isinstance(default, ast.Constant) else None
    return fields


def rope_defaults(config_class: Any) -> dict[str, Any]:
    bases = config_class.default_theta
    if isinstance(bases, dict) and "global" in bases:
        return {"rope_theta": bases["global"], "rope_local_base_freq": bases["local"]}
    rope = getattr(config_class(rope_theta=PROBE), "rope_parameters", None)
    if not rope or rope.get("rope_type") == "default":
        return {"rope_theta": bases}
    own = {name: value for name, value in rope.items() if value != PROBE}
    return {"rope_theta": bases, "rope_parameters": without_probe(own, config_class)}


def without_probe(rope: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """RoPE for each kind of layer has the class's own bases."""
    is_nested = any(isinstance(value, dict) for value in rope.values())
    return config_class().rope_parameters if is_nested and str(PROBE) in str(rope) else rope


def class_of(model_type: str) -> Any:
    outermost, *path = model_type.split(".")
    config_class = transformers.CONFIG_MAPPING[outermost]
    for name in path:
        config_class = config_class.sub_configs[name]
    return config_class


def default_of(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def describe(model_type: str) -> str:
    config_class = class_of(model_type)
    defaults = undeclared_fields(config_class)
    defaults |= {field.name: default_of(field) for field in dataclasses.fields(config_class)}
    if "rope_parameters" in defaults:
        defaults |= rope_defaults(config_class)
    # A class's token ids are those of its publisher's tokenizer, and no default for another.
    names = sorted(name for name in defaults if not name.endswith("_token_id"))
    own = {"aliases": config_class.attribute_map, "defaults": {n: defaults[n] for n in names}}
    # JSON has no infinity, so such a default counts as unset.
    return json.dumps(json.loads(json.dumps(own), parse_constant=lambda _: None))


def table() -> str:
    """One line for each class."""
    sources = "".join(path.read_text() for path in FAMILIES.glob("*.rs"))
    model_types = sorted(set(re.findall(r'model_type: "([\w.-]+)"', sources)))
    lines = [f'"{name}": {describe(name)}' for name in model_types]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(table())
