"""Lists the model types whose compressed-tensors folders transformers loads whole and right.

    WEIGH=... PYTHONPATH=tests python tests/reference/runtime_families.py [MODULE...]

It tries each small model of `catalog`. The list goes into `quant/runtime/linear.rs`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import catalog
import torch
import transformers
from compressed_tensors.compressors import decompress_module


def weights(model_class, folder):
    model, loading = model_class.from_pretrained(folder, output_loading_info=True)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            decompress_module(module)
    return model.state_dict(), set(loading["missing_keys"]) | set(loading["unexpected_keys"])


def check(row, source, output):
    """FP8 codes that are taken for values show in the weights, and other faults in the keys."""
    command = [os.environ["WEIGH"], "convert", source, f"{output}/", "--quant", "fp8_dynamic"]
    done = subprocess.run([*command, "--allow-loss", "untested_family"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    model_class = getattr(transformers, row.model_class)
    (before, odd_before), (after, odd) = weights(model_class, source), weights(model_class, output)
    assert odd <= odd_before or is_unused_layer(odd - odd_before, odd_before), odd - odd_before
    for name, value in before.items():
        error = (after[name].float() - value.float()).norm()
        assert error <= 0.05 * value.float().norm() or torch.equal(after[name], value), name


def is_unused_layer(names, unused):
    return all(name.removesuffix("_scale") in unused for name in names)


def verdicts(modules):
    """For each row of these modules: its model type, its name, and its fault if it has one."""
    for name, row in (item for module in modules for item in catalog.rows_of(module).items()):
        with tempfile.TemporaryDirectory() as home:
            source = catalog.build(row, Path(home, "source"))
            model_type = json.loads((source / "config.json").read_text()).get("model_type")
            try:
                check(row, source, Path(home, "output"))
                yield model_type, name, None
            except Exception as fault:
                yield model_type, name, repr(fault)


def main():
    transformers.logging.set_verbosity_error()
    passed, failed = set(), set()
    for model_type, name, fault in verdicts(sys.argv[1:] or catalog.modules()):
        if not fault:
            passed.add(model_type)
        # Such a model is refused whatever the list says.
        elif "runtime.experts" not in fault:
            failed.add(model_type)
        print(f"{model_type} ({name}): {fault or 'loads':.200}", flush=True)
    print(" ".join(sorted(passed - failed - {None})))


if __name__ == "__main__":
    main()
