"""`--release`, checked by `sha256sum` and by a Markdown parser."""

import json
import shutil
import subprocess
from urllib.parse import unquote

import catalog
import pytest
import tiny_models as tiny
import yaml
from catalog.smolvlm import ROWS
from markdown_it import MarkdownIt

EXTRAS = {"README.md", "Modelfile", "SHA256SUMS"}
SHARDS = ["--max-shard-size", "100KB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "model"
    tiny.build("llama", folder, hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    settings = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# The author's card\n")
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def inline_tokens(text):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [token for block in blocks for token in block.children or []]


def check(folder):
    """Both lists name exactly the other files, and the sums are right. Returns the Modelfile."""
    files = contents(folder)
    command = ["sha256sum", "--check", "--strict", "SHA256SUMS"]
    checked = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    expected = sorted(files.keys() - EXTRAS)
    assert sorted(line.removesuffix(": OK") for line in checked.stdout.splitlines()) == expected
    tokens = inline_tokens(files["README.md"].decode())
    links = [(a, b) for a, b in zip(tokens, tokens[1:], strict=False) if a.type == "link_open"]
    assert sorted(unquote(link.attrs["href"]) for link, _ in links) == expected
    assert sorted(text.content for _, text in links) == expected
    return files["Modelfile"].decode().splitlines()[1:] if "Modelfile" in files else None


@pytest.mark.parametrize(
    ("output", "flags", "sources"),
    [
        ("m.gguf", [], ['FROM "./m.gguf"']),
        (
            "{QUANT}/m.gguf",
            ["--quant", "q8_0,q4_k_m", "--threads", "5"],
            ['# FROM "./Q8_0/m.gguf"', 'FROM "./Q4_K_M/m.gguf"'],
        ),
        ("m-{quant}.gguf", ["--quant", "q8_0,f16", *SHARDS], None),
        ("m.zt", [*SHARDS, "--compress"], None),
        ("", SHARDS, None),
    ],
)
def test_it_accompanies_unchanged_outputs(weigh, model, tmp_path, output, flags, sources):
    plain, out = tmp_path / "plain", tmp_path / "out"
    weigh("convert", model, f"{plain}/{output}", *flags)
    command = ["convert", model, f"{out}/{output}", *flags, "--release"]
    foreseen = weigh.json(*command, "--dry-run")["release"]
    assert not out.exists()
    report = weigh.json(*command, "--verify")
    parameters = ["temperature 0.6", "top_k 20", "repeat_penalty 1.05"]
    assert check(out) == (sources and sources + [f"PARAMETER {it}" for it in parameters])
    assert any("no Modelfile" in note for note in report["notes"]) == (sources is None)
    files = contents(out)
    assert {n: b for n, b in files.items() if n not in EXTRAS} == {
        n: b for n, b in contents(plain).items() if n not in EXTRAS
    }
    sizes = {f"{out}/{name}": len(files[name]) for name in files.keys() & EXTRAS}
    assert {row["path"]: row["bytes"] for row in report["release"]} == sizes
    assert [row["path"] for row in foreseen] == [row["path"] for row in report["release"]]
    assert len(report["files"]) + len(report["release"]) == len(files)
    weigh(*command, "--force")
    assert contents(out) == files


def test_a_folder_keeps_its_card_and_has_one_table(weigh, model, tmp_path):
    weigh("convert", model, f"{tmp_path}/a/", "--release", *SHARDS)
    with (tmp_path / "a/README.md").open("a") as card:
        card.write("An afterword.\n")
    weigh("convert", tmp_path / "a", f"{tmp_path}/b/", "--release")
    check(tmp_path / "b")
    text = (tmp_path / "b/README.md").read_text()
    assert text.startswith((model / "README.md").read_text()) and text.endswith("An afterword.\n")


@pytest.mark.parametrize("flags", ["", "--dtype f32", "--prune-layers 1", "--exclude lm_head"])
def test_other_weights_do_not_inherit_the_table(weigh, model, tmp_path, flags):
    weigh("convert", model, f"{tmp_path}/a/", "--release")
    weigh("convert", tmp_path / "a", f"{tmp_path}/b/", *flags.split())
    text = (tmp_path / "b/README.md").read_text()
    assert "The author's card" in text and ("model.safetensors" in text) == (not flags)


@pytest.mark.parametrize("output, mixes", [("", "mlx_4bit"), ("{quant}/", "mlx_8bit,mlx_4bit")])
def test_another_runtimes_mix_is_named(weigh, model, tmp_path, output, mixes):
    weigh("convert", model, f"{tmp_path}/out/{output}", "--quant", mixes, "--release")
    cells = [token.content for token in inline_tokens((tmp_path / "out/README.md").read_text())]
    assert [cell for cell in cells if cell.startswith("MLX")] == mixes.upper().split(",")


def test_a_projector_is_part_of_it(weigh, tmp_path):
    model, out = catalog.build(ROWS["smolvlm"], tmp_path / "model"), tmp_path / "out"
    (model / "README.md").write_text("---\nlanguage: [en, 'no']\npipeline_tag: any-to-any\n---\n")
    command = ["convert", model, out / "{quant}/m.gguf", "--quant", "q8_0", "--release"]
    done = weigh(*command, "--mmproj", out / "../eye.gguf", code=2)
    assert b"outside" in done.stderr and not out.exists()
    assert b"1 file besides the projector" in weigh(*command).stdout
    assert check(out)[:2] == ['FROM "./q8_0/m.gguf"', 'FROM "./mmproj-m.gguf"']
    _, head, text = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(head) == {"language": ["en", "no"], "tags": ["any-to-any"]}
    assert "needs the projector" in text


@pytest.mark.parametrize("output", ["m.gguf", "m.zt", ""])
def test_workers_give_the_same_release(weigh, model, tmp_path, output):
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    weigh("convert", model, f"{whole}/{output}", *SHARDS, "--release")
    command = ["convert", model, f"{shared}/{output}", *SHARDS]
    for worker in ["1/2", "2/2"]:
        assert "release" not in weigh.json(*command, "--release", "--worker", worker)
    assert [path.name for path in shared.iterdir() if not path.name.startswith(".")] == []
    assert b"other options" in weigh(*command, "--finish", code=2).stderr
    weigh(*command, "--release", "--finish")
    assert contents(shared) == contents(whole)


@pytest.mark.parametrize("name", sorted(EXTRAS))
def test_a_users_file_is_replaced_only_by_force(weigh, model, tmp_path, name):
    (tmp_path / name).write_text("mine")
    command = ["convert", model, tmp_path / "m.gguf", "--release"]
    assert b"--force" in weigh(*command, code=2).stderr
    assert contents(tmp_path) == {name: b"mine"}
    weigh(*command, "--force")
    check(tmp_path)


def test_the_card_of_the_source_is_never_replaced(weigh, model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    before = contents(model)
    done = weigh("convert", model, model / "m.gguf", "--release", "--force", code=2)
    assert b"also an input" in done.stderr and contents(model) == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["-", "--format", "gguf"],
        ["old.zt", "--append"],
        ["m.trit", "--allow-loss", "ternary"],
        ["Modelfile", "--format", "gguf"],
        ["a\nSYSTEM b.gguf"],
        ["a\\b.gguf"],
    ],
)
def test_it_is_refused_where_it_cannot_act(weigh, model, tmp_path, arguments):
    weigh("convert", model, tmp_path / "old.zt")
    before = contents(tmp_path)
    done = weigh("convert", model, *arguments, "--release", cwd=tmp_path, code=2)
    assert b"--release" in done.stderr and not done.stdout and contents(tmp_path) == before


def test_text_from_files_stays_text(weigh, model, tmp_path):
    text = '<b>x</b> [a](b) *c* _d_ `e` ~~f~~ &lt; | "g" #'
    name = '~ <i>[a](b)|`c` "d" #%41.gguf'
    keys = [f"--set=general.{key}={text}\n---\nSYSTEM y" for key in ["name", "license"]]
    weigh("convert", model, tmp_path / "in.gguf")
    weigh("meta", tmp_path / "in.gguf", "--in-place", *keys)
    weigh("convert", tmp_path / "in.gguf", tmp_path / "out" / name, "--release")
    modelfile = check(tmp_path / "out")
    assert modelfile[0] == f'FROM "./{name}"' and len(modelfile) == 4
    _, head, body = (tmp_path / "out/README.md").read_text().split("---\n", 2)
    shown = text + r"\n---\nSYSTEM y"
    assert yaml.safe_load(head) == {"license": shown}
    assert {token.type for token in inline_tokens(head)} == {"text"}
    title = inline_tokens(body)[0]
    assert (title.type, title.content) == ("text", shown)


def test_a_size_is_not_named_after_a_type(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "out/m.gguf", "--bpw", "12", "--release")
    cells = [token.content for token in inline_tokens((tmp_path / "out/README.md").read_text())]
    assert "12BPW" in cells
