"""Leaving out, renaming, pruning, templates and keys, in the programs that load the result."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import catalog
import conversions
import pytest
import tiny_models as tiny
import torch
import transformers

SOURCES = Path(__file__).parents[2] / "crates/weighbridge/src"
TEMPLATE = "{% for m in messages %}<{{ m.content }}>\n{% endfor %}"


@pytest.fixture(scope="module")
def home(weigh, tmp_path_factory):
    home = tmp_path_factory.mktemp("editing")
    tiny.build("llama", home / "model", num_hidden_layers=4)
    weigh("convert", home / "model", home / "model.gguf")
    return home


def key(path, name):
    return tiny.read_gguf(path)[0][name][1]


def without_layers(row, folder, pruned):
    """What transformers computes when it steps over these layers of the whole model."""
    model = catalog.load(row, folder)[0]
    for layer in pruned:
        model.model.layers[layer].register_forward_hook(lambda _, inputs, output: inputs[0])
    return catalog.compute(row, model)


@pytest.mark.parametrize(
    "family, settings, lacks, layers, runs_in_llama_cpp",
    [
        ("llama", {}, [], [0, 2, 3], True),
        ("gemma2", {}, ["layer_types"], [1, 2], True),
        ("gemma2", {}, ["layer_types"], [1], False),
        ("gemma2", {}, [], [1, 2, 3, 4], False),
        ("smollm3", {}, [], [2], False),
        ("qwen3moe", {"mlp_only_layers": [1, 3]}, [], [0, 1], None),
        ("deepseek-v2", {"first_k_dense_replace": 2}, [], [1], True),
    ],
)
def test_pruned_layers_are_stepped_over(
    weigh, tmp_path, family, settings, lacks, layers, runs_in_llama_cpp
):
    row, folder = catalog.Row(tiny.FAMILIES[family][0], {}), tmp_path / "model"
    tiny.build(family, folder, torch.float32, **settings | {"num_hidden_layers": 5})
    tiny.edit_json(folder / "config.json", lacks)
    expected = without_layers(row, folder, layers)
    flags = ["--prune-layers", ",".join(map(str, layers)).replace("0,2,3", "0,2-3")]

    weigh("convert", folder, f"{tmp_path}/pruned/", *flags)
    pruned, missing = catalog.load(row, tmp_path / "pruned")
    assert not missing and tiny.relative_error(catalog.compute(row, pruned), expected) < 1e-5
    if runs_in_llama_cpp:
        weigh("convert", folder, gguf := tmp_path / "pruned.gguf", *flags)
        assert tiny.relative_error(conversions.run_text(row, gguf), expected) < 3e-3
    elif runs_in_llama_cpp is False:
        for mix in [], ["--quant", "q8_0"]:
            done = weigh("convert", folder, tmp_path / "pruned.gguf", *flags, *mix, code=2)
            assert b"--allow-loss layer_numbers" in done.stderr


@pytest.mark.parametrize("module, name", [("dots3_note", "published"), ("minimax", "m3-text")])
def test_a_layer_whose_indexer_is_not_shared_can_go(weigh, tmp_path, module, name):
    row = catalog.rows_of(module)[name]
    folder = catalog.build(row, tmp_path / "model")
    weigh("convert", folder, out := tmp_path / "out.gguf", "--prune-layers", "0", "--dtype", "f32")
    expected = without_layers(row, folder, [0])
    assert tiny.relative_error(conversions.run_text(row, out), expected) < 3e-3


def deep_latent_model(weigh, folder, layers, *flags, **settings):
    row = catalog.rows_of("glm4_moe")["glm4.7-flash"]
    row = replace(row, settings=row.settings | settings | {"num_hidden_layers": layers})
    catalog.build(replace(row, prepare=None), folder / "model")
    weigh("convert", folder / "model", folder / "stated.gguf", *flags)
    return row, folder / "stated.gguf"


@pytest.mark.parametrize(
    "layers, tokens, unset, value, settings",
    [
        (47, 154_880, "expert_gating_func", 2, {}),
        (48, 128_256, "attention.q_lora_rank", 0, {"q_lora_rank": None}),
        (26, 640, "attention.q_lora_rank", 0, {"q_lora_rank": None}),
    ],
)
def test_what_llama_cpp_infers_from_the_depth_is_kept(
    weigh, tmp_path, layers, tokens, unset, value, settings
):
    flags = ["--override-kv", f"deepseek2.{unset}=int:{value}"]
    row, stated = deep_latent_model(weigh, tmp_path, layers, *flags, **settings)
    edits = ["--unset", f"deepseek2.{unset}", "--set", f"deepseek2.vocab_size:u32={tokens}"]
    weigh("meta", stated, *edits, "-o", implied := tmp_path / "implied.gguf")
    outputs = [tmp_path / "a.gguf", tmp_path / "b.gguf"]
    for mix in [], ["--quant", "q8_0"]:
        for source, out in zip([stated, implied], outputs, strict=True):
            weigh("convert", source, out, "--prune-layers", "5", "--force", *mix)
        assert tiny.relative_error(*(conversions.run_text(row, it) for it in outputs)) < 1e-6


def test_pruning_stops_at_a_depth_where_llama_cpp_ignores_the_query_rank(weigh, tmp_path):
    source = deep_latent_model(weigh, tmp_path, 28)[1]
    done = weigh("convert", source, tmp_path / "out.gguf", "--prune-layers", "5", code=2)
    assert b"differently with fewer layers" in done.stderr


def test_an_old_minicpm_keeps_its_residual_scale(weigh, home, tmp_path):
    edits = ["--set", "general.architecture=minicpm"]
    for name, (kind, value) in tiny.read_gguf(home / "model.gguf")[0].items():
        if name.startswith("llama."):
            dtype = "f32" if kind == "FLOAT32" else "u32"
            edits += ["--unset", name, "--set", f"minicpm.{name[6:]}:{dtype}={value}"]
    weigh("meta", home / "model.gguf", *edits, "-o", old := tmp_path / "old.gguf")
    weigh("convert", old, out := tmp_path / "out.gguf", "--prune-layers", "1")
    assert key(out, "minicpm.residual_scale") == pytest.approx(1.4 / 4**0.5)


def test_every_route_prunes_alike(weigh, home, tmp_path):
    weigh("convert", home / "model", f"{tmp_path}/first/", "--prune-layers", "1-2")
    for out in "a.gguf", "b/":
        weigh("convert", home / "model.gguf", f"{tmp_path}/{out}", "--prune-layers", "2,1")
    weigh("diff", tmp_path / "first", tmp_path / "a.gguf")
    weigh("diff", tmp_path / "b", tmp_path / "a.gguf")


@pytest.mark.parametrize("mix", [[], ["--quant", "q8_0"]])
def test_a_pruned_model_has_as_many_shards_as_its_name_says(weigh, home, mix, tmp_path):
    weigh("convert", home / "model.gguf", tmp_path / "in/m.gguf", "--max-shard-size", "100KB")
    names = sorted(path.name for path in (tmp_path / "in").iterdir())
    flags = ["--prune-layers", "1-3", *mix]
    weigh("convert", tmp_path / "in" / names[0], out := tmp_path / "out" / names[0], *flags)
    assert len(names) > 2 and sorted(path.name for path in out.parent.iterdir()) == names
    weigh("convert", home / "model.gguf", whole := tmp_path / "whole.gguf", *flags)
    row = catalog.Row(tiny.FAMILIES["llama"][0], {})
    assert tiny.relative_error(*(conversions.run_text(row, it) for it in (out, whole))) < 1e-6


def test_pruning_cannot_add_to_a_file(weigh, home, tmp_path):
    weigh(*(line := ["convert", home / "model", tmp_path / "m.zt"]))
    assert b"last layers" in weigh(*line, "--append", "--prune-layers", "1", code=2).stderr


def test_the_shards_of_another_pruning_are_not_taken(weigh, home, tmp_path):
    line = ["convert", home / "model", f"{tmp_path}/out/", "--max-shard-size", "100KB"]
    weigh(*line, "--prune-layers", "1", "--worker", "1/1")
    weigh(*line, "--prune-layers", "2", "--finish", code=2)
    weigh(*line, "--prune-layers", "1", "--finish")


@pytest.mark.parametrize(
    "setting, named",
    [
        ({"cross_attention_layers": [1]}, "cross_attention_layers"),
        ({"decoder_sparse_step": 2}, "repeats every 2"),
        ({"model_type": "custom"}, "unknown what custom"),
        ({"quantization_config": {"ignore": ["model.layers.2.mlp"]}}, "name single layers"),
    ],
)
def test_settings_that_cannot_follow_are_refused(weigh, home, tmp_path, setting, named):
    folder = shutil.copytree(home / "model", tmp_path / "model")
    tiny.edit_json(folder / "config.json", **setting)
    done = weigh("convert", folder, f"{tmp_path}/out/", "--prune-layers", "1", code=2)
    assert named in done.stderr.decode()


def test_names_are_mended_before_they_are_mapped(weigh, home, tmp_path):
    folder = shutil.copytree(home / "model", tmp_path / "model")
    extra = {"model.layers.0.probe.weight": torch.ones(3), "step": torch.ones(1)}
    tiny.edit_weights(
        folder, lambda all: {re.sub(r"(\w+)_proj", r"proj_\1", k): all[k] for k in all} | extra
    )
    flags = ["--exclude", "*.probe.*", "--exclude", "tep", "--rename", r"proj_(\w+)=$1_proj"]
    weigh("convert", folder, tmp_path / "out.gguf", *flags)
    assert (tmp_path / "out.gguf").read_bytes() == (home / "model.gguf").read_bytes()


@pytest.mark.parametrize("flags", ["--exclude blk.1.attn_q", "--rename attn_q=query"])
def test_an_edit_may_not_keep_a_gguf_from_loading(weigh, home, flags, tmp_path):
    line = ["convert", home / "model.gguf", tmp_path / "out.gguf", *flags.split()]
    assert b"gguf.missing_tensor" in weigh(*line, code=2).stderr
    weigh(*line, "--allow-loss", "loadable")


@pytest.mark.parametrize("source", ["model", "model.gguf"])
def test_a_template_and_keys_reach_any_output(weigh, home, source, tmp_path):
    (file := tmp_path / "t.jinja").write_bytes(
        b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode()
    )
    (config := tmp_path / "t.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    flags = ["--override-kv", "llama.context_length=int:128", "--force", "--chat-template"]
    for rest in [file], [config, "--quant", "q8_0"]:
        weigh("convert", home / source, out := tmp_path / "out.gguf", *flags, *rest)
        assert key(out, "tokenizer.chat_template") == TEMPLATE
        assert key(out, "llama.context_length") == 128
    weigh("convert", home / source, f"{tmp_path}/out/", *flags, file)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    line = ["convert", home / source, file, "--format", "gguf", *flags, file]
    assert b"output.is_input" in weigh(*line, code=2).stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--exclude blk.0", "'blk.0' matches no tensor"),
        ("--exclude *", "leaves no tensor"),
        ("--rename nothing=x", "matches no tensor"),
        ("--rename norm", "REGEX=TEXT"),
        ("--rename (=x", "no regular expression"),
        ("--rename (norm)=$2", "no group 2"),
        (r"--rename \d=0", "two tensors have this name"),
        ("--prune-layers 4", "the model has 4"),
        ("--prune-layers 0-3", "leave 0 layers"),
        ("--prune-layers 3-1", "rising range"),
        ("--chat-template model/config.json", "JSON without"),
        ("--override-kv tokenizer.chat_template=str:{%", "does not parse"),
        ("--override-kv split.count=int:3", "split.* keys"),
        ("--allow-loss sliding_windows", "no loss is called 'sliding_windows'"),
    ],
)
@pytest.mark.parametrize("out", ["out/", "out.gguf"])
def test_an_edit_acts_or_is_refused(weigh, home, flags, message, out):
    done = weigh("convert", "model", out, *flags.split(), cwd=home, code=2)
    assert message in done.stderr.decode() and not (home / out).exists()


def test_every_loss_that_the_library_names_can_be_allowed(weigh, home):
    names = set()
    for path in SOURCES.rglob("*.rs"):
        text = path.read_text()
        constants = dict(re.findall(r'const (\w+): &str = "([^"]+)"', text))
        uses = re.findall(
            r'(?:\.lose\(|unreadable\.push\(\(|"allow_loss",)\s*("[^"]+"|[A-Z_]+)', text
        )
        names |= {
            constants.get(use, use.strip('"')) for use in uses if use[0] == '"' or use in constants
        }
    # Only a comparison reports this one.
    names.remove("tokenizer")
    assert len(names) > 60
    weigh(
        "convert", "model.gguf", "out.gguf", "--dry-run", "--allow-loss", ",".join(names), cwd=home
    )
