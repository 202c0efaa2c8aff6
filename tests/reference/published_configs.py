"""Plans a conversion of published configs at their true shapes, with weights that are holes.

    PYTHONPATH=tests WEIGH=target/debug/weigh python tests/reference/published_configs.py CONFIG...

Each CONFIG is a `config.json` under any name. The repository `ai-dynamo/aiconfigurator` has dozens.
The tensors are those that transformers would save for it, without its quantization.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import catalog
import tiny_models as tiny
import torch
import transformers
from conftest import required_path
from transformers.core_model_loading import revert_weight_conversion

TYPES = {torch.bfloat16: "BF16", torch.int64: "I64", torch.int32: "I32"}


def saved_tensors(folder, class_name):
    """The weights on the meta device, under the names that `save_pretrained` gives them."""
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_pretrained(folder))
    # transformers ties every T5 that it builds.
    is_untied = json.loads((folder / "config.json").read_text()).get("tie_word_embeddings") is False
    tied = set(model.all_tied_weights_keys) - ({"lm_head.weight"} if is_untied else set())
    weights = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    return revert_weight_conversion(model, weights)


def write_holes(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = tensor.dtype if tensor.dtype in TYPES else torch.bfloat16
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        header[name] = {"dtype": TYPES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def without_ids_or_quantization(config):
    """The tokenizer is not the model's, so its tokens' ids would mean nothing."""
    dropped = ("quantization_config", "bos_token_id", "eos_token_id")
    return {
        name: without_ids_or_quantization(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in dropped
    }


def row_of(class_name):
    rows = (row for module in catalog.modules() for row in catalog.rows_of(module).values())
    return next((row for row in rows if row.model_class == class_name), None)


def plan(path, folder):
    """`weigh`'s report. The row of the class, if there is one, lends its tokenizer."""
    config = without_ids_or_quantization(json.loads(path.read_text()))
    class_name = config["architectures"][0]
    (folder / "config.json").write_text(json.dumps(config))
    write_holes(folder / "model.safetensors", saved_tensors(folder, class_name))
    row = row_of(class_name) or catalog.Row(class_name, {})
    tiny.write_tokenizer(row.tokenizer, folder)
    for name, content in ({"preprocessor_config.json": catalog.PIXELS} | row.files).items():
        if name.endswith("processor_config.json"):
            (folder / name).write_text(json.dumps(content))
    command = [required_path("WEIGH"), "convert", folder, folder / "model.gguf", "--dry-run"]
    return subprocess.run([*command, "--quant", "q4_k_m"], capture_output=True, text=True)


def main():
    failed = 0
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            try:
                done = plan(path, Path(folder))
            except Exception as error:
                print(f"{path.name}: transformers cannot build it: {error!r:.200}")
                failed += 1
                continue
            failed += done.returncode != 0
            said = done.stderr + "".join(it for it in done.stdout.splitlines(True) if "write" in it)
            print(f"{path.name}: {'FAILS' if done.returncode else 'ok'}")
            for line in said.replace(f"{folder}/", "").splitlines():
                print(f"    {line:.300}", flush=True)
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
