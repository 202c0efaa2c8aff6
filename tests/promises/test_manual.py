"""The examples run, both the manual's and those of every release, and the links lead somewhere.

Each `sh` or `python` block runs in a fresh folder, where the inputs that it names are small
stand-ins. A `shell` block needs a server, a cluster or an installation, so its `weigh` commands
are only parsed, and a `py` block needs Ray, so its calls are only matched to their signature. The
`rust` blocks are doctests of the library.
"""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("fuzz/*.md")])
RELEASES = [Path(__file__).parent / "releases" / version for version in ["0.1.0"]]
#: The examples of a release that no longer run, by their test's id. Each has some words of its
#: upgrade step in CHANGELOG.md.
BROKEN = {}
# The word that a command writes to, and so must not be there before it runs.
OUTPUT = r"(?:weigh convert \S+|\s-o|--out|--output|--outfile|>) '?([^\s']+)"


def blocks(language):
    """Each distinct block. A release's comes first, so that its id stays the same."""
    pages = {
        f"{r.name}-{name}": r / f"{name}.md" for r in RELEASES for name in ("examples", "names")
    }
    cases = {}
    for name, page in [*pages.items(), *((page.stem, page) for page in PAGES)]:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        for number, block in enumerate(found):
            key = f"{name}-{language}-{number}"
            marks = pytest.mark.xfail(key in BROKEN, reason="see CHANGELOG.md", strict=True)
            cases.setdefault(block, pytest.param(block.replace("\\\n", ""), id=key, marks=marks))
    assert cases
    return list(cases.values())


@pytest.fixture(scope="module")
def inputs(weigh, fixtures, tmp_path_factory):
    home = tmp_path_factory.mktemp("inputs")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    tiny_models.build("llama", home / "model", **sizes)
    tiny_models.build("llama", home / "deep", num_hidden_layers=6)
    for seed, name in enumerate(["adapter", "style"]):
        settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(tiny_models.new_model("llama", seed, **sizes), settings)
        adapted.save_pretrained(home / name)
    torch.save({"weight": torch.ones(2, 3)}, home / "pytorch_model.bin")
    (home / "template.jinja").write_text("{{ messages }}")
    (home / "calibration.txt").write_text("\n".join(tiny_models.CORPUS[:120]))
    for line in [
        "model/ model.gguf",
        "model/ model-q4_k_m.gguf --quant q4_k_m",
        "model/model.safetensors model.safetensors",
        "model/ model.zt",
        "model/ model.trit --allow-loss ternary",
        "model/ tuned/ --lora adapter/",
    ]:
        weigh("convert", *line.split(), cwd=home)
    weigh("meta", home / "model.gguf", "--set=tokenizer.chat_template={{x}}", "--in-place")
    measure = "llama-imatrix -m model.gguf -f calibration.txt -o model.imatrix -c 64 -t 1"
    subprocess.run(measure.split(), cwd=home, check=True, capture_output=True)
    fp8 = shutil.copytree(home / "model", home / "model-fp8")
    tensors = load_file(fp8 / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(2, 2)[: len(tensors[name]) // 128].clone()
    save_file(tensors, fp8 / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny_models.edit_json(fp8 / "config.json", quantization_config=scheme)
    shutil.copytree(fixtures / "trit/checkpoint", home / "bitnet")
    shutil.copy(fixtures / "trit/model_v0.trit", home / "old.trit")
    shutil.copy(fixtures / "fucina/gguf/input_f32.gguf", home / "in.gguf")
    shutil.copytree(fixtures / "fucina/checkpoint_lora", home / "checkpoint")
    return home


def supply(inputs, text, outputs, folder):
    """Copies each input that `text` names, unless the first mention is one of `outputs`."""
    written = {found.start(found.lastindex) for found in re.finditer(outputs, text)}
    firsts = {word[0]: word.start() for word in [*re.finditer(r"[\w.-]+", text)][::-1]}
    for source in inputs.iterdir():
        if source.name in firsts and firsts[source.name] not in written:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name)


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_run(block, weigh, inputs, tmp_path):
    supply(inputs, re.sub("  #.*", "", block), OUTPUT, tmp_path)
    # That two models differ is no failure.
    command = f'weigh() {{ {shlex.quote(str(weigh.path))} "$@" || [ "$? $1" = "1 diff" ]; }}\n'
    shell = ["bash", "-euo", "pipefail", "-c", command + block.replace(" && ", "; ")]
    done = subprocess.run(shell, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("block", blocks("python"))
def test_python_runs(block, inputs, tmp_path, monkeypatch):
    supply(inputs, block, r'(?:convert\("[^"]*",|save_file\(\w+,) "([^"]+)', tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(block, {})


@pytest.mark.parametrize("block", [b for b in blocks("shell") if "weigh " in b.values[0]])
def test_the_commands_that_cannot_run_here_parse(block, weigh):
    text = re.sub(r"\$\{?\w+\}?", "1", block)
    for command in re.findall(r'\bweigh ([a-z][^|>#&;"\n]*)', text):
        weigh(*shlex.split(command), "--help")


@pytest.mark.parametrize("block", blocks("py"))
def test_the_calls_that_need_a_cluster_fit(block, monkeypatch):
    import weighbridge.ray

    convert, ray = mock.create_autospec(weighbridge.ray.convert), mock.Mock()
    monkeypatch.setattr(weighbridge.ray, "convert", convert)
    monkeypatch.setitem(sys.modules, "ray", ray)
    exec(block, {"ray": ray, "weighbridge": weighbridge})
    inspect.signature(weighbridge.convert).bind(*convert.call_args.args, **convert.call_args.kwargs)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_releases_flags_are_still_there(release, weigh):
    for command, *flags in map(str.split, (release / "flags.txt").read_text().splitlines()):
        present = re.findall(r"(?<!\S)--?[a-z][\w-]*", weigh(command, "-h").stdout.decode())
        assert [flag for flag in flags if flag not in present] == [], command


def test_each_broken_example_has_its_upgrade_step():
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    languages = "sh", "shell", "py", "python"
    assert set(BROKEN) <= {case.id for language in languages for case in blocks(language)}
    assert [key for key, words in BROKEN.items() if words not in changelog] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            broken += [f"{path}#{anchor}"] * (anchor not in anchors)
    assert broken == []


def test_the_manual_stays_short():
    assert len(list(ROOT.glob("docs/**/*.md"))) <= 20
