"""`verify` against llama.cpp's loader, and the conversions and edits that would break a GGUF."""

import json
import re
import shutil

import broken_models
import catalog
import gguf_file
import pytest
import tiny_models as tiny
from broken_models import llama_refusal
from conftest import required_path

TOKENS, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.chat_template"


def converted(weigh, row, out):
    module, name = row.split(":")
    folder = catalog.build(catalog.rows_of(module)[name], out / "model")
    weigh("convert", folder, out / "model.gguf", "--dtype", "f32")
    return out / "model.gguf"


@pytest.fixture(scope="module")
def model(weigh, tmp_path_factory):
    return converted(weigh, "llama:llama", tmp_path_factory.mktemp("loadable"))


def changed(model, path, changes):
    """A change is a new key or tensor, a function of the old one, or `None` to remove it."""
    keys, tensors = gguf_file.read(model)
    for name, change in changes.items():
        entries = tensors if name.endswith((".weight", ".bias", ".scale")) else keys
        entries[name] = change(*entries[name]) if callable(change) else change
        if change is None:
            del entries[name]
    return broken_models.write(path, keys, tensors)


def rules(weigh, path):
    return {fault["rule"] for fault in broken_models.faults(weigh.path, path)}


def f32(*shape):
    return "F32", list(shape), b""


def shorter(form, values):
    return form, values[:-1]


REFUSED = [
    ("missing_key", {"general.architecture": None}),
    ("architecture", {"general.architecture": ("text", "lama")}),
    ("missing_key", {"general.architecture": ("text", "qwen2")}),
    ("missing_key", {"llama.block_count": None}),
    ("missing_key", {"llama.context_length": None}),
    ("missing_key", {"llama.attention.layer_norm_rms_epsilon": None}),
    ("missing_key", {"tokenizer.ggml.model": None}),
    ("missing_key", {TOKENS: None}),
    ("missing_key", {"tokenizer.ggml.merges": None}),
    ("key_type", {"llama.block_count": ("Q", 2)}),
    ("key_type", {"llama.rope.freq_base": ("I", 10000)}),
    ("key_type", {"tokenizer.ggml.eos_token_id": ("text", "2")}),
    ("key_value", {"tokenizer.ggml.pre": ("text", "none such")}),
    ("key_value", {"llama.rope.scaling.type": ("text", "dynamic")}),
    ("key_length", {"llama.attention.head_count": ("[I]", [4, 4, 4])}),
    ("settings", {"llama.block_count": ("I", 2**32 - 1)}),
    ("settings", {"llama.expert_used_count": ("I", 2)}),
    ("settings", {"llama.rope.dimension_count": ("I", 2)}),
    ("missing_tensor", {"llama.block_count": ("I", 3)}),
    ("missing_tensor", {"blk.1.attn_k.weight": None}),
    ("missing_tensor", {"token_embd.weight": None}),
    ("missing_tensor", {"llama.expert_count": ("I", 4), "llama.expert_used_count": ("I", 2)}),
    ("surplus_tensor", {"llama.block_count": ("I", 1)}),
    ("surplus_tensor", {"blk.0.attn_q_norm.weight": f32(16)}),
    ("shape", {"llama.feed_forward_length": ("I", 32)}),
    ("shape", {"llama.attention.head_count_kv": None}),
    ("shape", {"blk.0.ffn_down.weight": lambda _, shape, __: f32(*shape[::-1])}),
    ("shape", {"blk.0.attn_output.bias": f32(3)}),
    ("shape", {TOKENS: shorter}),
    ("vocabulary", {"tokenizer.ggml.token_type": shorter}),
    ("vocabulary", {TOKENS: lambda form, tokens: (form, [*tokens[:-1], tokens[9]])}),
]


@pytest.mark.parametrize(("rule", "changes"), REFUSED)
def test_it_fails_where_llama_cpp_refuses(weigh, model, tmp_path, rule, changes):
    path = changed(model, tmp_path / "m.gguf", changes)
    assert llama_refusal(path)
    assert f"gguf.{rule}" in rules(weigh, path)


@pytest.mark.parametrize(
    ("expected", "changes"),
    [
        (set(), {"output.weight": None, "blk.0.attn_q.scale": f32(1)}),
        (set(), {"llama.attention.head_count": ("[i]", [4, 4])}),
        (set(), {"llama.ssm.state_size": ("text", "unread")}),
        ({"gguf.token_id"}, {"tokenizer.ggml.eos_token_id": ("I", 640)}),
        ({"gguf.chat_template"}, {TEMPLATE: ("text", "{% if a %}")}),
        ({"gguf.chat_template"}, {f"{TEMPLATE}.tool_use": ("text", "{{ a")}),
    ],
)
def test_of_what_llama_cpp_loads_only_ids_and_templates_fail(
    weigh, model, tmp_path, expected, changes
):
    path = changed(model, tmp_path / "m.gguf", changes)
    assert not llama_refusal(path)
    assert rules(weigh, path) == expected


@pytest.mark.parametrize("row", ["deepseek:v3", "jamba:jamba", "modernbert:modernbert"])
def test_it_agrees_with_llama_cpp_on_random_changes(weigh, tmp_path, row):
    outcomes = list(broken_models.compare(weigh.path, converted(weigh, row, tmp_path), 8, seed=0))
    assert [details for verdict, details in outcomes if verdict in ("missed", "wronged")] == []
    assert "refused" in dict(outcomes)


def test_a_model_whose_layers_are_all_sliding_passes(weigh, tmp_path):
    pattern = {"gemma3.attention.sliding_window_pattern": ("I", 0)}
    path = changed(converted(weigh, "gemma:gemma3", tmp_path), tmp_path / "m.gguf", pattern)
    assert rules(weigh, path) == set()


def test_the_table_has_every_architecture(weigh, tmp_path):
    names = {row["name"] for row in weigh.json("architectures")} - {"clip"}
    paths = [
        broken_models.write(
            tmp_path / name, {"general.architecture": ("text", name)}, {"a": f32(1)}
        )
        for name in [*names, "later"]
    ]
    *known, later = map(json.loads, weigh("verify", "--json", *paths, code=1).stdout.splitlines())
    for report in known:
        rerun = f"run tests/reference/loader_table for {report['source']}"
        assert any(".block_count" in fault["message"] for fault in report["faults"]), rerun
    assert later["ok"] and "'later' is unknown" in str(later["warnings"])


def of_templates(path, texts):
    keys = {"general.architecture": ("text", "llama"), "tokenizer.ggml.model": ("text", "none")}
    keys |= {f"{TEMPLATE}.{name}": ("text", text) for name, text in texts.items()}
    return broken_models.write(path, keys, {})


def test_llama_cpps_own_templates_and_vocabularies_pass(weigh, tmp_path):
    models = required_path("LLAMA_CPP_SOURCE") / "models"
    texts = {path.stem: path.read_text() for path in models.glob("templates/*.jinja")}
    assert len(texts) > 50
    report = weigh.json("verify", of_templates(tmp_path / "m.gguf", texts))
    assert TEMPLATE not in str(report["warnings"]) and "chat template" in str(report["checks"])
    weigh("verify", *(models / f"ggml-vocab-{name}.gguf" for name in ("llama-spm", "bert-bge")))


def test_no_template_overflows_the_stack(weigh, tmp_path):
    count = 21_000
    valid = {
        "signs": "{{ " + "-" * 3 * count + "a }}",
        "calls": "{{ a" + "()" * 3 * count + " }}",
        "sum": "{{ 1" + "+1" * 3 * count + " }}",
        "elif": "{% if a %}" + "{% elif a %}" * count + "{% endif %}",
        "costly": "{{ ([1] * 9999999999) | list }}",
        "endless": "{{ " + "-" * 10**6 + "a }}",
    }
    nested = {"brackets": "{{ " + "(" * count, "blocks": "{% if a %}" * count}
    report = weigh.json("verify", of_templates(tmp_path / "m.gguf", valid | nested), code=1)
    assert re.findall(r"chat_template\.(\w+)", str(report["faults"])) == list(nested)
    assert re.findall(r"chat_template\.(\w+)", str(report["warnings"])) == ["endless"]


def test_adapters_and_importance_matrices_have_rules_of_their_own(weigh, tmp_path):
    adapter = {"general.type": "adapter", "general.architecture": "llama", "adapter.type": "lora"}
    for keys, first, second in [
        (adapter, "a.weight.lora_a", "a.weight.lora_b"),
        ({"general.type": "imatrix"}, "a.weight.in_sum2", "a.weight.counts"),
    ]:
        keys = {name: ("text", value) for name, value in keys.items()}
        path = broken_models.write(tmp_path / "m.gguf", keys, {first: f32(8, 2), second: f32(2, 8)})
        assert rules(weigh, path) == set()
        broken_models.write(path, keys, {first: f32(8, 2)})
        assert rules(weigh, path) == {"gguf.missing_tensor"}


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("meta --unset llama.block_count -o", "missing_key"),
        ("meta --unset general.architecture -o", "missing_key"),
        ("meta --set tokenizer.ggml.eos_token_id=640 -o", "token_id"),
        ("meta --set tokenizer.chat_template={%if -o", "chat_template"),
        ("convert --quant q8_0 --verify --override-kv llama.block_count=int:3", "missing_tensor"),
        ("convert --exclude blk.0.attn_k.weight", "missing_tensor"),
        ("convert --rename attn_k=attn_key", "surplus_tensor"),
    ],
)
def test_an_edit_that_breaks_it_is_refused_unless_meant(weigh, model, tmp_path, command, rule):
    verb, *flags = command.split()
    command = [verb, model, *flags, out := tmp_path / "out.gguf"]
    refusal = weigh(*command, code=2).stderr.decode()
    assert f"gguf.{rule}" in refusal and "--allow-loss" in refusal and not out.exists()
    assert b"as allowed" in weigh(*command, "--allow-loss", "loadable").stderr
    assert f"gguf.{rule}" in rules(weigh, out)


def test_the_sources_faults_are_passed_on_with_a_note(weigh, model, tmp_path):
    faults = {"blk.1.attn_k.weight": None, "tokenizer.ggml.eos_token_id": ("I", 640)}
    source, out = changed(model, tmp_path / "m.gguf", faults), tmp_path / "out.gguf"
    assert b"2 faults" in weigh("convert", source, out, "--quant", "q8_0", "--verify").stderr
    weigh("meta", out, "--set", "tokenizer.ggml.eos_token_id=641", "--in-place", code=2)
    weigh("meta", out, "--set", "tokenizer.ggml.eos_token_id=2", "--in-place")
    assert rules(weigh, out) == {"gguf.missing_tensor"}

    folder = shutil.copytree(model.with_name("model"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% if a %}")
    assert b"gguf.chat_template" in weigh("convert", folder, out, "--force").stderr


def test_split_models_and_several_files_are_edited_in_place(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a.gguf", "--max-shard-size", "300KB")
    first, *later = parts = sorted(tmp_path.glob("a-*.gguf"))
    whole, before = shutil.copy(model, tmp_path / "b.gguf"), [it.read_bytes() for it in later]
    weigh("meta", later[0], "--set", "note=x", "--in-place")
    edit = ["--unset", "note", "--set", "general.name=new", "--in-place"]
    assert b"b.gguf" in weigh("meta", *parts, whole, *edit, code=2).stderr
    assert weigh("meta", first, "note").stdout == b"x"
    weigh("meta", whole, "--set", "note=x", "--in-place")
    weigh("meta", *parts, whole, *edit)
    assert weigh("meta", whole, "general.name").stdout == b"new"
    assert [it.read_bytes() for it in later] == before and len(later) > 0
    assert sorted(tmp_path.iterdir()) == [*parts, whole]
    weigh("diff", first, whole)
    weigh("verify", first, whole)
    assert (tiny.llama_logits(first)[1] == tiny.llama_logits(model)[1]).all()
