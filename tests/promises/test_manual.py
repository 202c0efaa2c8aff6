"""The manual's examples run, and its links lead somewhere.

Each `sh` or `python` block runs in a fresh folder, where the inputs that it names are small
stand-ins. A `shell` block needs a server, a cluster or an installation, so its `weigh` commands
are only parsed. The `rust` blocks are doctests of the library.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("fuzz/*.md")])
# The word that a command writes to, and so must not be there before it runs.
OUTPUT = r"(?:weigh convert \S+|\s-o|--out|--output|--outfile|>) '?([^\s']+)"


def blocks(language):
    cases = []
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        for number, block in enumerate(found):
            cases.append(pytest.param(block.replace("\\\n", ""), id=f"{page.stem}-{number}"))
    return cases


@pytest.fixture(scope="module")
def inputs(weigh, fixtures, tmp_path_factory):
    home = tmp_path_factory.mktemp("inputs")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    tiny_models.build("llama", home / "model", **sizes)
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
        "model/ model.trit",
        "model/ tuned/ --lora adapter/",
    ]:
        weigh("convert", *line.split(), cwd=home)
    weigh("meta", home / "model.gguf", "--set=tokenizer.chat_template=x", "--in-place")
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


def test_the_commands_that_cannot_run_here_parse(weigh):
    text = "".join(block.values[0] for block in blocks("shell"))
    commands = re.findall(r'\bweigh ([a-z][^|>#&;"\n]*)', re.sub(r"\$\{?\w+\}?", "1", text))
    assert commands
    for command in commands:
        weigh(*shlex.split(command), "--help")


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
