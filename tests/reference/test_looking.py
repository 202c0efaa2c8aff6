"""`info`, `ls --group` and `diff`, against what transformers, peft, gguf and NumPy say, and the
replies to other tools' habits, which are run in a shell."""

import json
import re
import shlex
import shutil
import subprocess
from html.parser import HTMLParser

import gguf
import numpy as np
import peft
import pytest
import tiny_models
from safetensors.numpy import save_file

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def home(weigh, tmp_path_factory):
    home = tmp_path_factory.mktemp("looking")
    tiny_models.build("llama", home / "model", **SIZES)
    (home / "model/chat_template.jinja").write_text("{{ messages }}")
    (home / "model/generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"])
    peft.get_peft_model(tiny_models.new_model("llama", **SIZES), settings).save_pretrained(
        home / "adapter"
    )
    tiny_models.edit_json(home / "adapter/adapter_config.json", base_model_name_or_path="o/n")
    weigh("convert", home / "model", home / "m.gguf", "--quant", "q8_0")
    weigh("convert", home / "adapter", home / "adapter.gguf", "--base", home / "model")
    return home


def test_info_says_the_same_of_a_folder_and_its_gguf(weigh, home):
    folder, quantized = (weigh.json("info", home / name) for name in ("model", "m.gguf"))
    tokens = gguf.GGUFReader(home / "m.gguf").fields["tokenizer.ggml.tokens"].contents()
    for info in folder, quantized:
        assert (info["layers"], info["context_length"], info["vocabulary"]) == (2, 256, 640)
        assert info["chat_templates"] == [{"name": "default", "characters": 14}]
        assert {token["id"] for token in info["end_tokens"]} >= {1, 2}
        assert all(token["text"] == tokens[token["id"]] for token in info["end_tokens"])
        assert (info["name"].lower(), info["adapter"]) == ("model", None)
    assert (folder["mix"], quantized["mix"]) == (None, "q8_0")
    assert b"context length  256\n" in weigh("info", home / "m.gguf").stdout


@pytest.mark.parametrize("mix, bits", [("mlx_4bit", 4.5), ("fp8_block", 8), ("nvfp4a16", 4.5)])
def test_info_counts_the_weights_of_a_quantized_folder(weigh, home, mix, bits, tmp_path):
    written = weigh.json("convert", home / "model", f"{tmp_path}/q/", "--quant", mix)
    assert [row["weights"] for row in written["types"] if row["type"] == "scales"] == [0]
    plain, info = (weigh.json("info", folder) for folder in (home / "model", tmp_path / "q"))
    assert info["weights"] == plain["weights"]
    row = next(row for row in info["types"] if row["type"] == "quantized")
    assert row["bits_per_weight"] == pytest.approx(bits, abs=0.1)


def test_info_of_adapters_and_of_broken_settings(weigh, home, tmp_path):
    expected = {"ranks": [2], "alpha": 6, "base": "o/n"}
    assert weigh.json("info", home / "adapter")["adapter"] == expected
    assert weigh.json("info", home / "adapter.gguf")["adapter"] == expected | {"base": None}
    broken = shutil.copytree(home / "model", tmp_path / "broken")
    (broken / "tokenizer_config.json").write_text("[")
    done = weigh("info", broken)
    assert b"tokenizer_config.json" in done.stderr and b"layers          2" in done.stdout


@pytest.mark.parametrize("command", ["info", "id", "verify"])
def test_several_models_each_get_their_own_result(weigh, home, command):
    done = weigh(command, "m.gguf", "absent", "model", "--json", cwd=home, code=2)
    alone = [{"source": it, **weigh.json(command, it, cwd=home)} for it in ("m.gguf", "model")]
    assert [json.loads(line) for line in done.stdout.splitlines()] == alone
    assert b"error: absent" in done.stderr
    assert b"m.gguf" in weigh(command, "m.gguf", "model", cwd=home).stdout
    code = 1 if command == "verify" else 2
    weigh(command, "model/chat_template.jinja", "m.gguf", cwd=home, code=code)


@pytest.fixture
def pair(tmp_path):
    """Layer N is off by about N percent, and the norms are equal."""
    random = np.random.default_rng(0)
    kinds = "q.weight", "experts.0.up.weight", "experts.1.up.weight", "norm"
    a = {f"l.{n}.{k}": random.normal(0, n, (4, 64)) for n in (1, 2, 10) for k in kinds}
    noise = {name: random.normal(1, int(name.split(".")[1]) / 100, (4, 64)) for name in a}
    b = {name: a[name] * (1 if "norm" in name else noise[name]) for name in a}
    for name, tensors in {"a": a, "b": b}.items():
        save_file({k: v.astype("f4") for k, v in tensors.items()}, tmp_path / f"{name}.safetensors")

    def error(part):
        names = [name for name in a if part in name and "norm" not in name]
        old, new = (np.stack([side[name] for name in names]) for side in (a, b))
        return pytest.approx(np.linalg.norm(old - new) / np.linalg.norm(old), rel=1e-4)

    return (tmp_path / "a.safetensors", tmp_path / "b.safetensors"), error


def test_ls_folds_layers_and_experts(weigh, pair):
    groups = weigh.json("ls", pair[0][0], "--group")["groups"]
    assert {it["name"]: (it["tensor_count"], it["bytes"], it["layers"]) for it in groups} == {
        "l.*.q.weight": (3, 3072, [1, 2, 10]),
        "l.*.experts.*.up.weight": (6, 6144, [1, 2, 10]),
        "l.*.norm": (3, 3072, [1, 2, 10]),
    }
    assert b"1-2,10" in weigh("ls", pair[0][0], "--group").stdout


def test_diff_sums_up_and_takes_a_pattern_and_a_tolerance(weigh, pair):
    files, error = pair
    found = weigh.json("diff", *files, code=1)
    assert found["relative_error"] == error("")
    layers = [(it["name"], it["relative_error"]) for it in found["layers"]]
    assert layers == [(f"l.{n}", error(f"l.{n}.")) for n in (1, 2, 10)]
    assert weigh("diff", *files, code=1).stdout.startswith(b"relative error 0.")
    assert weigh.json("diff", *files, "experts", code=1)["relative_error"] == error("experts")
    assert weigh.json("diff", *files, "*.norm")["equal"] == 3
    assert b"matches" in weigh("diff", *files, "typo", code=2).stderr
    found = weigh.json("diff", *files, "--tolerance", "0.05", code=1)
    assert (found["within_tolerance"], len(found["changed"])) == (6, 3)
    assert weigh.json("diff", *files, "--tolerance", "0.2")["same"]
    for wrong in "--tolerance=nan", "--tolerance=-1", "--force", "--html=page.gguf":
        weigh("diff", *files, wrong, code=2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def test_the_page_has_the_errors_and_is_published_like_any_output(weigh, pair, tmp_path):
    (files, error), page = pair, tmp_path / "page.html"
    weigh("diff", *files, "--html", page, code=1)
    [title] = [title for title in Page(page).titles if title.startswith("l.10.q.weight")]
    assert float(re.search(r"([\d.]+)%", title)[1]) == round(100 * error("l.10.q").expected, 2)
    assert str(tmp_path) not in page.read_text()
    assert b"--force" in weigh("diff", *files, "--html", page, code=2).stderr
    weigh("diff", files[0], files[0], "--html", page, "--force")
    assert "same: 12 tensors equal" in Page(page).text
    shutil.copy(files[1], page)
    refused = weigh("diff", files[0], page, "--html", page, "--force", code=2)
    assert b"output.is_input" in refused.stderr and page.read_bytes() == files[1].read_bytes()


def test_names_stay_text_on_the_page(weigh, tmp_path):
    markup = "\"'><img src=x onerror=x>&amp;"
    files = [tmp_path / f"{markup}{value}.safetensors" for value in (1, 2)]
    for value, path in zip([1, np.nan], files, strict=True):
        names = f"{markup}.0.{markup}", markup, f"{markup}{value}"
        save_file({name: np.full(2, value, "f4") for name in names}, path, {markup: str(value)})
    weigh("diff", *files, "--html", tmp_path / "page.html", "--tolerance", "9", code=1)
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"img", "src", "onerror", "script", "href"}
    assert f"{markup}.0.{markup}" in page.text and "infinite relative error" in page.text


def reply(weigh, line, folder, code=2):
    errors = weigh(*shlex.split(line), cwd=folder, code=code).stderr.decode()
    return re.search(r"[Rr]un:\s+weigh (.*)", errors)[1]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("convert model o.gguf Q4_0 2", "convert model o.gguf --quant q4_0 --threads 2"),
        ("convert model Q8_0", "convert model model-q8_0.gguf --quant q8_0"),
        (
            """quantize model "it's $o.gguf" Q8_0""",
            r"convert model 'it'\''s $o.gguf' --quant q8_0",
        ),
        ("split --split-max-size 1M m.gguf o", "convert m.gguf o.gguf --max-shard-size 1M"),
        ("-q inspect m.gguf", "info m.gguf -q"),
        ("convert -o o.gguf model --outtype fp16", "convert model o.gguf --dtype f16"),
        ("convert model --outtype=q8_0", "convert model model-q8_0.gguf --quant q8_0"),
        ("convert model o/ --quant q4_0", "convert model o/model-q4_0.gguf --quant q4_0"),
        (
            "convert model o/ --quant q8_0,q4_0",
            "convert model 'o/model-{quant}.gguf' --quant q8_0,q4_0",
        ),
        ("convert adapter o/ --base model", "convert model o/ --lora adapter"),
        ("convert model o.gguf --base adapter", "convert model o.gguf --lora adapter"),
    ],
)
def test_a_habit_gets_a_command_that_works(weigh, home, tmp_path, typed, meant):
    folder = shutil.copytree(home, tmp_path / "home")
    assert reply(weigh, typed, folder) == meant
    assert len([*folder.iterdir()]) == len([*home.iterdir()])
    subprocess.run(f"{shlex.quote(str(weigh.path))} {meant}", shell=True, cwd=folder, check=True)


def test_habits_whose_reply_is_not_run(weigh, home, tmp_path):
    assert reply(weigh, "diff o/n m.gguf", home) == "diff hf://o/n m.gguf"
    meant = "convert hf://o/n n-q4_k_m.gguf --quant q4_k_m"
    assert reply(weigh, "quantize o/n", home) == meant
    assert reply(weigh, 'inspect "https://me:it\'s@host/m?key"', home) == "info https://host/m"
    line = f"convert adapter {tmp_path}/o.gguf --base model --quant q8_0"
    assert reply(weigh, line, home, code=0).endswith("--lora adapter --force")
    for slip in "info model/absent", "convert model m.gguf", "quantize model o.gguf --nonsense":
        assert b"Run:" not in weigh(*slip.split(), cwd=home, code=2).stderr
    refused = weigh("convert", home / "model", tmp_path / "s.gguf", "--stream", code=2)
    assert b"--stream" in refused.stderr


def test_types_have_other_tools_names(weigh, home):
    names = {"fp16": "f16", "Float16": "f16", "torch.bfloat16": "bf16", "fp32": "f32"}
    for flag in "--dtype", "--quant":
        for theirs, ours in names.items():
            plan = weigh.json("convert", home / "model", "o.gguf", flag, theirs, "--dry-run")
            assert plan["types"][0]["type"] == ours


def test_help_is_in_groups_with_examples_that_parse(weigh):
    overview = weigh("--help").stdout.decode()
    commands = re.findall(r"^\.SH \"WEIGH (.*)\"", weigh("man").stdout.decode(), re.M)
    assert len(commands) > 15
    for command in map(str.lower, commands):
        assert f"\n  {command} " in overview
        text = weigh(command, "--help").stdout.decode()
        assert "\nOther:" not in text and max(map(len, text.splitlines())) <= 100
        examples = re.findall(r"^  weigh (.*)", text.split("Examples:")[1], re.M)
        assert examples
        for example in examples:
            weigh(*shlex.split(example), "--help")
    flags = re.findall(r"^ {6}(--\S+)", weigh("convert", "-h").stdout.decode(), re.M)
    assert flags[:4] == ["--quant", "--size", "--dtype", "--lora"]
