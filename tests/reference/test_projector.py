"""Where a projector goes and which types it gets. The catalog has its contents."""

import catalog
import gguf_file
import pytest
import tiny_models as tiny
from catalog.smolvlm import ROWS
from name_a_colour import SMOLVLM

FC, PATCHES = "mm.model.fc.weight", "v.patch_embd.weight"


@pytest.fixture
def model(tmp_path):
    return catalog.build(ROWS["smolvlm"], tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "out").mkdir()
    return folder


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def types(path):
    return {name: tensor[0] for name, tensor in gguf_file.read(path)[1].items()}


@pytest.mark.parametrize(
    ("output", "flags", "expected"),
    [
        ("m.gguf", [], ["m.gguf", "mmproj-m.gguf"]),
        ("m.gguf", ["--no-mmproj"], ["m.gguf"]),
        ("m.gguf", ["--mmproj", "eye.gguf", "--verify"], ["eye.gguf", "m.gguf"]),
        ("m.gguf", ["--dry-run"], []),
        (
            "m-{quant}.gguf",
            ["--quant", "q8_0,q4_0"],
            ["m-q4_0.gguf", "m-q8_0.gguf", "mmproj-m.gguf"],
        ),
        ("m.{QUANT}.v2.gguf", ["--quant", "q8_0"], ["m.Q8_0.v2.gguf", "mmproj-m.v2.gguf"]),
        (
            "a/{quant}-GGUF/m.gguf",
            ["--quant", "q8_0"],
            ["a/GGUF/mmproj-m.gguf", "a/q8_0-GGUF/m.gguf"],
        ),
        ("{quant}/m.gguf", ["--quant", "q8_0"], ["mmproj-m.gguf", "q8_0/m.gguf"]),
    ],
)
def test_it_is_written_once_and_whatever_the_mix(weigh, model, out, output, flags, expected):
    done = weigh("convert", model, output, *flags, cwd=out)
    assert names(out) == expected
    assert b"left out" not in done.stderr
    for name in [name for name in expected if name.startswith(("mmproj", "eye"))]:
        assert types(out / name)[FC] == "F16"


def test_workers_share_it_and_it_is_never_split(weigh, model, out, tmp_path):
    weigh("convert", model, tmp_path / "m.gguf")
    command = ["convert", model, out / "m.gguf", "--max-shard-size", "100KB"]
    for step in ["--worker", "2/2"], ["--worker", "1/2"], ["--finish"]:
        weigh(*command, *step)
    assert len(names(out)) > 2
    assert (out / "mmproj-m.gguf").read_bytes() == (tmp_path / "mmproj-m.gguf").read_bytes()


def test_the_report_has_it(weigh, model, out):
    report = weigh.json("convert", model, out / "m.gguf")
    size = (out / "mmproj-m.gguf").stat().st_size
    assert report["mmproj"]["files"] == [{"path": str(out / "mmproj-m.gguf"), "bytes": size}]


def test_a_projector_that_is_there_stops_both_files(weigh, model, out):
    (out / "mmproj-m.gguf").write_text("mine")
    assert b"output.exists" in weigh("convert", model, out / "m.gguf", code=2).stderr
    assert names(out) == ["mmproj-m.gguf"]


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0"])
def test_its_own_type_is_the_references(weigh, model, out, dtype):
    weigh("convert", model, out / "m.gguf", "--mmproj-type", dtype, "--dtype", "f32")
    theirs = tiny.reference_convert(model, out / "theirs.gguf", dtype, mmproj=True)
    assert gguf_file.read(out / "mmproj-m.gguf") == gguf_file.read(theirs)


def test_only_a_matrix_that_would_overflow_becomes_bf16(weigh, model, out):
    def enlarge(weights):
        weights["model.connector.modality_projection.proj.weight"][3, 5] = 1e6
        return weights

    tiny.edit_weights(model, enlarge)
    weigh("convert", model, out / "m.gguf")
    stored = types(out / "mmproj-m.gguf")
    assert (stored[FC], stored["v.blk.0.attn_q.weight"], stored[PATCHES]) == ("BF16", "F16", "F32")
    done = weigh("convert", model, out / "n.gguf", "--mmproj-type", "f16", code=2)
    assert b"cast.overflow" in done.stderr


def test_a_stream_gets_the_text_model_and_a_note(weigh, model, out):
    done = weigh("convert", model, "-", "--format", "gguf", cwd=out)
    assert b"only the text model" in done.stderr
    assert names(out) == []
    weigh("convert", model, out / "m.gguf")
    assert done.stdout == (out / "m.gguf").read_bytes()


@pytest.mark.parametrize("fault", ["tensor", "setting", "processor", "wrapper"])
def test_a_tower_that_cannot_be_mapped_leaves_the_text_model(weigh, model, out, fault):
    vision = ROWS["smolvlm"].settings["vision_config"]
    if fault == "tensor":
        extra = {"model.vision_model.gate.weight": catalog.noise("", [4])}
        tiny.edit_weights(model, lambda weights: weights | extra)
    elif fault == "setting":
        tiny.edit_json(model / "config.json", vision_config=vision | {"hidden_act": "relu"})
    elif fault == "processor":
        (model / "preprocessor_config.json").unlink()
    else:
        wrapper = {"model_type": "eyes", "architectures": ["EyesForConditionalGeneration"]}
        tiny.edit_json(model / "config.json", **wrapper)
    weigh("convert", model, out / "m.gguf", "--mmproj", out / "eye.gguf", code=2)
    assert b"only the text model" in weigh("convert", model, out / "m.gguf").stderr
    assert names(out) == ["m.gguf"]


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("m.gguf", ["--mmproj", "eye.gguf", "--no-mmproj"]),
        ("m.gguf", ["--mmproj", "m.gguf"]),
        ("m.gguf", ["--mmproj", "new/../m.gguf", "--force"]),
        ("m.gguf", ["--mmproj", "eye/"]),
        ("m.gguf", ["--mmproj-type", "q4_k"]),
        ("m.gguf", ["--mmproj", "eye.gguf", "--raw"]),
        ("m.zt", ["--mmproj", "eye.gguf"]),
        ("-", ["--format", "gguf", "--mmproj", "eye.gguf"]),
    ],
)
def test_an_option_that_cannot_act_is_refused(weigh, model, out, output, flags):
    assert b"mmproj" in weigh("convert", model, output, *flags, code=2, cwd=out).stderr
    assert names(out) == []


def test_a_model_without_towers_has_none_to_name(weigh, out, tmp_path):
    model = tiny.build("llama", tmp_path / "text")
    done = weigh("convert", model, out / "m.gguf", "--mmproj", out / "eye.gguf", code=2)
    assert b"no vision or audio tower" in done.stderr
    weigh("convert", model, out / "m.gguf", "--no-mmproj")


def test_a_published_projector_is_the_references(weigh, out):
    folder = tiny.download(SMOLVLM)
    weigh("convert", folder, out / "m.gguf", "--no-sync")
    theirs = tiny.reference_convert(folder, out / "theirs.gguf", "f16", mmproj=True)
    (our_keys, ours), (their_keys, theirs) = map(gguf_file.read, [out / "mmproj-m.gguf", theirs])
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    acting = [name for name in their_keys if name.startswith("clip.")]
    assert [our_keys[name] for name in acting] == [their_keys[name] for name in acting]
