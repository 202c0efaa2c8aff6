"""Writes the table of what transformers does to a checkpoint's tensors as it loads them.

    python tests/reference/loading_steps.py

peft names an adapter's tensors after the loaded model, so a merge needs this to find them in the
checkpoint. The table has one line for each class of the catalog that has such steps.
"""

import copy
import json
import re
from pathlib import Path

import catalog
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

TABLE = Path(__file__).resolve().parents[2] / "crates/weighbridge/src/lora/loading.json"
LOOKAHEAD = re.compile(r"\(\?!((?:[^()]|\([^()]*\))*)\)")
PLAIN_RENAMES = ("WeightRenaming", "PrefixChange")


def pattern_of(source):
    """Our regular expressions cannot look ahead, so an empty group marks where `unless` applies."""
    source = source.replace("*.", r".*\.") + (r"\b" if source[-1].isalnum() else "")
    unless = LOOKAHEAD.findall(source)
    text = LOOKAHEAD.sub("(?P<stop>)", source)
    assert len(unless) <= 1 and not re.search(r"\(\?<?[=!]", text), source
    return {"text": text} | ({"unless": f"^(?:{unless[0]})"} if unless else {})


def operation_of(operation, is_stack):
    """Those that do more than move whole rows or transpose are `Other`, which is refused."""
    settings, rows = vars(operation), int(is_stack)
    match type(operation).__name__:
        case "MergeModulelist" if settings["dim"] == 0:
            return "Stack"
        case "Concatenate" | "Chunk" as name if settings["dim"] == rows:
            return name
        case "Interleave" if settings["dim"] == rows and not settings["inverse"]:
            return "Unzip"
        case "Transpose" if {settings["dim0"], settings["dim1"]} == {rows, rows + 1}:
            return "TransposeToFit" if settings["check_dims"] else "Transpose"
        case "PermuteForRope" if not settings["inverse"]:
            names = settings["permute_layer_names"] or [""]
            return {"UnzipHeads": {"config": settings["subconfig_key"], "modules": names}}
        case "Inkling2UnpadVocab":
            return "Trim"
        case "Inkling2LoopDequantizeExperts":
            return "Dequantize"
    return "Other"


def step_of(transform):
    step = {
        "sources": [pattern_of(source) for source in transform.source_patterns],
        "targets": transform.target_patterns,
    }
    if transform.scope_prefix is not None:
        body, scope = (
            f"{it}." if it else "" for it in (transform.base_model_prefix, transform.scope_prefix)
        )
        step["scopes"] = [body + scope, scope]
    if hasattr(transform, "operations"):
        is_stack = re.search(r"\bexperts\.\w+$", transform.target_patterns[0]) is not None
        step["operations"] = [operation_of(it, is_stack) for it in transform.operations]
    return step


def steps_of(model):
    """Without the renames that compute a name. An adapter then finds no target under it."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    known = (t for t in transforms if hasattr(t, "operations") or type(t).__name__ in PLAIN_RENAMES)
    return [step_of(transform) for transform in known]


def key_of(model):
    return f"{model.config.model_type} {type(model).__name__}"


def table():
    classes = {}
    for module in catalog.modules():
        for row in catalog.rows_of(module).values():
            model_class = getattr(transformers, row.model_class)
            with torch.device("meta"):
                model = model_class(model_class.config_class(**copy.deepcopy(row.settings)))
            # A wrapper's steps depend on the models in it.
            steps = classes.setdefault(key_of(model), [])
            steps += [step for step in steps_of(model) if step not in steps]
    lines = [f'"{key}": {json.dumps(steps)}' for key, steps in sorted(classes.items()) if steps]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(table())
