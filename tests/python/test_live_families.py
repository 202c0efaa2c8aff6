"""Live models and `names="hf"`, for families of the catalog. `EVERY_FAMILY=1` tries them all."""

import os
import shutil

import catalog
import gguf_file
import pytest
import torch
import transformers

import weighbridge as wb
import weighbridge.torch as wt

ROWS = {
    f"{module}:{name}": row
    for module in catalog.modules()
    for name, row in catalog.rows_of(module).items()
}
# Each has another kind of step between its checkpoint and its modules.
SAMPLE = ["llama:mixtral", "gpt_neox:published", "pixtral:llava", "glm4_moe:glm4.5", "bert:bert"]
MODELS_OWN = "model.safetensors", "config.json", "generation_config.json"


class Processor:
    """Saves a folder's tokenizer and image settings, as a processor of transformers does."""

    def __init__(self, folder):
        self.folder = folder

    def save_pretrained(self, folder):
        def ignore(parent, _):
            return MODELS_OWN if parent == str(self.folder) else ()

        shutil.copytree(self.folder, folder, ignore=ignore, dirs_exist_ok=True)


@pytest.fixture(scope="module", params=ROWS if os.environ.get("EVERY_FAMILY") else SAMPLE)
def case(request, tmp_path_factory):
    """The row, its loaded model, its processor, and a folder with the GGUF of what those save."""
    row, out = ROWS[request.param], tmp_path_factory.mktemp("row")
    published = catalog.build(row, out / "published")
    model = getattr(transformers, row.model_class).from_pretrained(published)
    model.save_pretrained(out / "saved")
    Processor(published).save_pretrained(out / "saved")
    return row, model, Processor(published), out


def options_of(row):
    pairs = zip(row.flags[::2], row.flags[1::2], strict=True)
    options = {}
    for flag, value in pairs:
        options.setdefault(flag[2:].replace("-", "_"), []).append(value)
    return {name: it[0] if len(it) == 1 else it for name, it in options.items()} | {"sync": False}


def contents(source, path, **options):
    """The keys and tensors of the model and of its projector, but for the folder's name."""
    wb.convert(source, path, **options)
    files = [gguf_file.read(it) for it in (path, *path.parent.glob(f"mmproj-{path.name}"))]
    return [keys | tensors | {"general.name": None} for keys, tensors in files]


def test_a_live_model_gives_the_gguf_of_its_saved_folder(case):
    row, model, processor, out = case
    saved = contents(out / "saved", out / "saved.gguf", **options_of(row))
    live = contents(model, out / "live.gguf", tokenizer=processor, **options_of(row))
    assert len(live) >= 1 + bool(row.senses)
    for ours, expected in zip(live, saved, strict=True):
        assert [name for name in ours | expected if ours.get(name) != expected.get(name)] == []


@pytest.mark.filterwarnings("ignore::weighbridge.Note")
def test_hf_names_fill_the_model(case):
    row, model, _, out = case
    wb.convert(out / "published", out / "f32.gguf", dtype="f32", no_mmproj=True, **options_of(row))
    if not row.back:
        with pytest.raises(wb.Error) as caught:
            wt.load_file(out / "f32.gguf", names="hf")
        assert "arch.inverse" in str(caught.value)
        return
    wb.convert(out / "f32.gguf", f"{out}/back/", sync=False)
    named = transformers.AutoConfig.from_pretrained(out / "back").architectures[0]
    loaded = catalog.load(row, out / "back", named)[0]
    state, expected = wt.load_file(out / "f32.gguf", names="hf"), loaded.state_dict()
    # llama.cpp has no use for BERT's pooler, so no GGUF has it.
    expected = {name: it for name, it in expected.items() if not name.startswith("pooler.")}
    assert list(state) == list(expected)
    for name, tensor in expected.items():
        assert torch.equal(state[name].to(tensor.dtype), tensor), name
    assert not loaded.load_state_dict(state, strict=False).unexpected_keys
