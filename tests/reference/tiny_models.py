"""Small seeded checkpoints of every architecture, and the reference programs that judge them.

    folder = build("qwen3", tmp_path / "model", hidden_size=256)
    reference_convert(folder, tmp_path / "theirs.gguf", "bf16")

Shapes and settings not named come from `SIZES` and the family's row in `FAMILIES`.
"""

import contextlib
import copy
import functools
import importlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from conftest import required_path
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tiny_tokenizers import (  # noqa: F401
    CORPUS,
    PATTERNS,
    SPLITTERS,
    TOKENS,
    Tokenizer,
    tokenizer_files,
    write_tokenizer,
)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

PROMPT = "The value of an assignment is bound to the name when the block runs, 12345 times over."
TEXTS = [
    PROMPT,
    "  Two spaces,\ttabs\n\n\nand lines \r\n  end  ",
    "I'VE said it's 3.14159 or 1000000; they'll pay $20/month... camelCaseName",
    "naïve café, Ελληνικά, 日本語, 🦙",
    "a <think> and an end <|endoftext|> within the text",
]
# More rows than tokens, so that every model has fillers.
SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
# More than ten, so that numeric order differs from that of the names.
EXPERTS = GROUPED | {"num_local_experts": 12, "num_experts_per_tok": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROUTED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 3,
    "topk_group": 2,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
LINEAR = GROUPED | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1]},
}
SLIDING, FULL = "sliding_attention", "full_attention"

# The class, the tokenizer and the settings.
FAMILIES = {
    "llama": ("LlamaForCausalLM", "llama-bpe", GROUPED),
    "mistral": (
        "MistralForCausalLM",
        "spm+json",
        GROUPED | {"sliding_window": None, "head_dim": 32},
    ),
    "mixtral": ("MixtralForCausalLM", "spm", EXPERTS),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", "qwen2", GROUPED | {"head_dim": 32}),
    "qwen3moe": (
        "Qwen3MoeForCausalLM",
        "qwen2",
        EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("Gemma2ForCausalLM", "gemma", GEMMA),
    "gemma3": ("Gemma3ForCausalLM", "gemma", GEMMA | {"num_hidden_layers": 7}),
    "phi3": ("Phi3ForCausalLM", "spm", GROUPED | {"original_max_position_embeddings": 256}),
    "gpt-oss": ("GptOssForCausalLM", "gpt-4o", EXPERTS | {"head_dim": 32, "sliding_window": 8}),
    "gpt2": ("GPT2LMHeadModel", "gpt-2", {"intermediate_size": None}),
    "bert": ("BertModel", "wordpiece", {"bos_token_id": None, "eos_token_id": None}),
    "bitnet": (
        "BitNetForCausalLM",
        "spm",
        GROUPED | {"hidden_act": "silu", "tie_word_embeddings": True},
    ),
    "granite": (
        "GraniteForCausalLM",
        "refact",
        GROUPED
        | {"attention_multiplier": 0.125, "embedding_multiplier": 12.0}
        | {"residual_multiplier": 0.22, "logits_scaling": 8.0},
    ),
    "smollm3": ("SmolLM3ForCausalLM", "dbrx", GROUPED | {"num_hidden_layers": 5}),
    "ministral3": (
        "Ministral3ForCausalLM",
        "tekken",
        GROUPED
        | {
            "head_dim": 32,
            "rope_parameters": YARN
            | {"factor": 32.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
    ),
    "deepseek-v2": (
        "DeepseekV2ForCausalLM",
        "deepseek-llm",
        LATENT
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "scoring_func": "softmax"}
        | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v3": ("DeepseekV3ForCausalLM", "deepseek-v3", LATENT | {"scoring_func": "sigmoid"}),
    "glm4moe": (
        "Glm4MoeForCausalLM",
        "glm4",
        GROUPED
        | ROUTED
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}
        | {"num_mtp_layers": 0},
    ),
    "qwen35": ("Qwen3_5ForCausalLM", "qwen35", LINEAR),
    "qwen35moe": (
        "Qwen3_5MoeForCausalLM",
        "qwen35",
        LINEAR
        | {"num_experts": 12, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
    ),
    # As the small published models: inputs for each layer, and shared caches.
    "gemma4": (
        "Gemma4ForCausalLM",
        "gemma4",
        GROUPED
        | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "num_hidden_layers": 4}
        | {"layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 30.0}
        | {"vocab_size": TOKENS, "vocab_size_per_layer_input": TOKENS}
        | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "bos_token_id": 2, "eos_token_id": 1},
    ),
}


def randomize(model, seed=0):
    """Gives every parameter values that matter: no zero biases, no norms of exactly one."""
    generator = torch.Generator().manual_seed(seed)
    # These multiply by one plus a norm's weight.
    adds_one = re.match("gemma[23]|qwen3_5", model.config.model_type)
    buffers = [pair for pair in model.named_buffers() if pair[0].endswith(("_bias", "_scalar"))]
    for name, parameter in [*model.named_parameters(), *buffers]:
        values = torch.randn(parameter.shape, generator=generator)
        is_norm = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        scale = 0.2 if parameter.ndim == 1 else 1 / np.sqrt(parameter.shape[-1])
        parameter.data.copy_(values * scale + (is_norm and not adds_one))
    return model.eval()


def new_model(family, seed=0, **settings):
    name, _, own = FAMILIES[family]
    model_class = getattr(transformers, name)
    return randomize(
        model_class(model_class.config_class(**copy.deepcopy(SIZES | own | settings))), seed
    )


def build(family, folder, dtype=torch.bfloat16, tokenizer=None, save=None, **settings):
    """Writes a checkpoint. `save` holds arguments for `save_pretrained`."""
    new_model(family, **settings).to(dtype).save_pretrained(folder, **save or {})
    write_tokenizer(tokenizer or FAMILIES[family][1], folder)
    # Published checkpoints have this, and the reference converter needs it.
    if family == "gpt2":
        edit_json(folder / "config.json", n_ctx=SIZES["max_position_embeddings"])
    return folder


def download(repository):
    """A published model's folder, from the Hub's cache."""
    wanted = ["*.json", "*.txt", "spiece.model", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["o*/*"]))


def all_weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))


@functools.cache
def reference_converter():
    """The reference's `conversion` package, with the `gguf` that it was written for."""
    source = required_path("LLAMA_CPP_SOURCE")

    def pop_gguf():
        names = [name for name in sys.modules if name.split(".")[0] == "gguf"]
        return {name: sys.modules.pop(name) for name in names}

    installed = pop_gguf()
    with mock.patch.object(sys, "path", [str(source / "gguf-py"), str(source), *sys.path]):
        import conversion
        import conversion.base

        # They import `gguf` too, so they must load while it is theirs.
        for module in {*conversion.TEXT_MODEL_MAP.values(), *conversion.MMPROJ_MODEL_MAP.values()}:
            importlib.import_module(f"conversion.{module}")
    pop_gguf()
    sys.modules.update(installed)
    return conversion


def reference_convert(folder, output, outtype, pre=None, joins=False, mmproj=False, **own):
    """Runs the reference converter. It knows vocabularies by hash, so `pre` names a new one's.

    With `joins`, it joins some of Qwen 3.5's projections, which build 9222 then cannot load.
    `own` are attributes for its class, as its flags set them.
    """
    conversion = reference_converter()
    base = conversion.base
    file_type = base.gguf.LlamaFileType[
        "ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"
    ]
    settings = base.ModelBase.load_hparams(folder, False)
    kind = base.ModelType.MMPROJ if mmproj else base.ModelType.TEXT
    model_class = conversion.get_model_class(base.get_model_architecture(settings, kind), mmproj)
    with torch.inference_mode(), contextlib.ExitStack() as patches:

        def patch(owner, name, value):
            patches.enter_context(mock.patch.object(owner, name, value))

        patches.enter_context(contextlib.redirect_stderr(io.StringIO()))
        # An architecture's own tensor names are written into this table of the class.
        patches.enter_context(mock.patch.dict(base.gguf.TensorNameMap.block_mappings_cfg))
        if pre is not None:
            patch(base.TextModel, "get_vocab_base_pre", lambda *_: pre)
        for name, value in own.items():
            patch(model_class, name, value)
        if "Qwen3_5" in model_class.__name__:
            # Its --no-mtp, without which it needs a drafting layer.
            patch(model_class, "no_mtp", "mtp.fc.weight" not in all_weights(folder))
            if not joins:
                patch(model_class, "_SHARED_INPUT_MERGES", ())
        model_class(folder, file_type, output).write()
    return output


def read_gguf(path):
    """Keys as (wire type, value), and tensors as (type, dimensions, bytes), both in order."""
    # The reader slices its array once for each token, which is far slower on a map.
    with mock.patch.object(np, "memmap", lambda path, mode: np.fromfile(path, np.uint8)):
        reader = gguf.GGUFReader(path)
    keys = {
        name: ("/".join(kind.name for kind in field.types), field.contents())
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    tensors = {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes())
        for tensor in reader.tensors
    }
    return keys, tensors


def run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


# Without these, llama.cpp's attention rounds to f16.
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1"]


def llama_tokens(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape"))


def llama_logits(path, prompt=PROMPT):
    """The ids of `prompt` and llama.cpp's logits at each of them."""
    results = path.with_suffix(".results")
    run("llama-results", "-m", path, "-p", prompt, "-o", results, "-c", "0", *EXACT)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return tensors["tokens"].tolist(), tensors["logits"].reshape(len(tensors["tokens"]), -1)


def llama_ends(path):
    """The ids on which llama.cpp ends generation, as it lists them when it loads `path`."""
    done = subprocess.run(
        ["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, check=True
    )
    return set(map(int, re.findall(rb"EOG token += (\d+)", done.stderr)))


def llama_embeddings(path):
    """The ids of `PROMPT` and llama.cpp's embedding of each."""
    flags = ["--embedding", "--pooling", "none", "--embd-normalize", "-1", "--save-logits"]
    run("llama-debug", "-m", path, "-p", PROMPT, *flags, "--logits-output-dir", path.parent, *EXACT)
    stem = path.parent / f"llamacpp-{path.stem}-embeddings"
    ids = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
    return ids, np.fromfile(f"{stem}.bin", np.float32).reshape(len(ids), -1)


def transformers_output(folder, ids):
    """Logits, or an encoder's embeddings, in f32. Every weight must load."""
    config = json.loads((folder / "config.json").read_text())
    model, loading = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [name for name in loading["missing_keys"] if not name.startswith("pooler.")]
    # It runs no drafting layer, and knows GLM's only by the published models' depths.
    drafting = f"model.layers.{config.get('num_hidden_layers')}."
    assert not [name for name in loading["unexpected_keys"] if not name.startswith(drafting)]
    with torch.inference_mode():
        return model(torch.tensor([ids]))[0][0].numpy()


def relative_error(values, expected):
    # In f32 the square of a RoPE divisor of 1e30 overflows, and any error would pass.
    values, expected = np.asarray(values, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
