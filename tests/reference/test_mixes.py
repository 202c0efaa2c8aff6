"""`weigh convert --quant` against `llama-quantize`, on small seeded models."""

import ctypes
import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from tiny_models import read_gguf

PLAIN = """F32 F16 BF16 COPY Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS
    MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K TQ2_0 TQ1_0 Q1_0 Q2_0""".split()
# libggml spends seconds on search tables for these in every process, so they run in this one.
SLOW_TO_START = ["IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
NEED_IMATRIX = ["Q2_K_S", "IQ3_XS", *SLOW_TO_START]
MIXES = PLAIN + NEED_IMATRIX

# `narrow` is the length of ffn_down's rows, and of all rows in a ragged model.
MODELS = {
    "dense": dict(layers=17, kv_heads=2),
    "tied": dict(layers=17, kv_heads=8, narrow=384, tied=True),
    "ragged": dict(layers=9, kv_heads=4, width=384, narrow=128, tied=True),
    "experts": dict(layers=9, kv_heads=8, experts=8, narrow=384),
    "shared experts": dict(layers=17, kv_heads=8, experts=4, arch="qwen2moe"),
    "falcon": dict(layers=17, kv_heads=1, arch="falcon", fused=True),
    "fused": dict(layers=9, kv_heads=8, arch="phi3", fused=True, tied=True),
    "70B": dict(layers=80, kv_heads=1),
    "65B": dict(layers=80, kv_heads=8),
}


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(
    path, layers, kv_heads, arch="llama", width=256, narrow=256, experts=0, fused=False, tied=False
):
    """llama-quantize looks at names and rows only, so each matrix has just a few rows."""
    writer = gguf.GGUFWriter(path, arch)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(narrow)
    writer.add_head_count(8)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)

    shapes = {"token_embd.weight": (4, width), "position_embd.weight": (4, width)}
    if arch != "falcon":
        del shapes["position_embd.weight"]
    for layer in reversed(range(layers)):
        attention = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
        block = {name: (2, width) for name in [*attention, "attn_output"]}
        stack = {"_exps": (experts,)} if experts else {"": ()}
        if arch == "qwen2moe":
            stack["_shexp"] = ()
            block["ffn_gate_inp_shexp"] = (1, width)
        for suffix, outer in stack.items():
            for name, row in [("ffn_up", width), ("ffn_gate", width), ("ffn_down", narrow)]:
                block[name + suffix] = (*outer, 2, row)
        if experts:
            block["ffn_gate_inp"] = (experts, width)
        block["attn_norm"] = (width,)
        block["attn_q_norm"] = (2, width)
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"blk.{layer}.ffn_up.bias"] = (2, width)
    # Padding would hide which type 42 is meant, if every matrix were that small.
    shapes["blk.0.attn_output.weight"] = (16, width)
    if not tied:
        shapes["output.weight"] = (4, width)

    random = np.random.default_rng(layers)
    for name, shape in shapes.items():
        dtype = np.float32 if "norm" in name else np.float16
        writer.add_tensor(name, (random.standard_normal(shape) * 0.05).astype(dtype))
    save(writer)
    return {n: s for n, s in shapes.items() if re.fullmatch(r"blk.*(?<!norm)\.weight", n)}


def write_imatrices(folder, shapes):
    """The same kind of sums in both formats. In the newer, one expert has seen no token."""
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(folder / "imatrix.gguf", "imatrix")
    writer.add_array("imatrix.datasets", ["first.txt", "second.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 64)
    older = struct.pack("<i", len(shapes))
    for name, shape in shapes.items():
        experts = shape[0] if len(shape) == 3 else 1
        sums = random.exponential(100, (experts, shape[-1])).astype(np.float32)
        counts = random.integers(1, 500, (experts, 1)).astype(np.float32)
        counts[1:2] = 0
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
        older += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size)
        older += sums.tobytes()
    save(writer)
    (folder / "imatrix.dat").write_bytes(older + struct.pack("<ii8s", 5, 8, b"wiki.txt"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, folder in folders.items():
        write_imatrices(folder, write_model(folder / "model.gguf", **MODELS[name]))
    return folders


def llama_quantize(*arguments):
    program = Path(os.environ["LLAMA_CPP_BUILD"]) / "llama-quantize"
    run = subprocess.run([program, *map(str, arguments), "1"], capture_output=True)
    log = run.stderr.decode(errors="replace")
    assert run.returncode == 0, log[-2000:]
    return log


def contents(path, skip=()):
    reader = gguf.GGUFReader(path)
    keys = [(name, field.types, field.contents()) for name, field in reader.fields.items()]
    tensors = [
        (t.name, t.tensor_type.name, list(t.shape), t.data.tobytes()) for t in reader.tensors
    ]
    return [entry for entry in keys + tensors if not entry[0].startswith(skip)]


def assert_same_file(ours, theirs):
    if ours.read_bytes() != theirs.read_bytes():
        for our_entry, their_entry in zip(contents(ours), contents(theirs), strict=True):
            assert our_entry[:3] == their_entry[:3]
            assert our_entry == their_entry, f"the bytes of {our_entry[0]} differ"
        pytest.fail("the files differ in their layout")


@pytest.fixture
def compare(weigh, tmp_path):
    def compare(source, mix, *options):
        ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
        log = llama_quantize(*options, source, theirs, mix)
        run = weigh("convert", source, ours, "--quant", mix, *options, "--force", "--json")
        assert_same_file(ours, theirs)
        fallbacks = re.findall(r"warning: (\S+) .* for type +(\S+)\).* back to +(\S+)", log)
        reported = json.loads(run.stdout)["fallbacks"]
        assert [(f["tensor"], f["wanted"], f["given"]) for f in reported] == [
            (name, wanted.lower(), given.lower()) for name, wanted, given in fallbacks
        ]
        return ours

    return compare


@pytest.mark.parametrize("model", ["dense", "ragged", "experts"])
@pytest.mark.parametrize("mix", [mix for mix in MIXES if mix not in SLOW_TO_START])
def test_every_mix_gives_the_same_file(compare, models, model, mix):
    folder = models[model]
    if mix not in NEED_IMATRIX:
        compare(folder / "model.gguf", mix)
    compare(folder / "model.gguf", mix, "--imatrix", folder / "imatrix.gguf")


class Importances(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t)]


class Parameters(ctypes.Structure):
    """`llama_model_quantize_params` of the current reference."""

    _fields_ = [
        *[(name, ctypes.c_int32) for name in ["threads", "file_type", "output", "embedding"]],
        ("switches", ctypes.c_bool * 6),
        ("imatrix", ctypes.POINTER(Importances)),
        ("overrides", ctypes.c_void_p * 3),
        ("buffer", ctypes.c_size_t),
    ]


def quantize_in_process(source, matrix, mix, output):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(matrix).tensors}
    means = {}
    for name in [name.removesuffix(".counts") for name in stored if name.endswith(".counts")]:
        sums, counts = stored[f"{name}.in_sum2"], stored[f"{name}.counts"]
        means[name] = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
    entries = [Importances(name.encode(), m.ctypes.data, m.size) for name, m in means.items()]

    llama = ctypes.CDLL(str(Path(os.environ["LLAMA_CPP_BUILD"]) / "libllama.so"))
    llama.llama_model_quantize_default_params.restype = Parameters
    parameters = llama.llama_model_quantize_default_params()
    parameters.threads, parameters.file_type = 1, gguf.LlamaFileType[f"MOSTLY_{mix}"]
    parameters.imatrix = (Importances * (len(entries) + 1))(*entries)
    assert llama.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(parameters)) == 0


def assert_set_has_the_same_tensors(weigh, source, matrix, mixes, folder):
    weigh("convert", source, folder / "{QUANT}", "--format", "gguf", "--imatrix", matrix,
          "--quant", ",".join(mixes))  # fmt: skip
    for mix in mixes:
        quantize_in_process(source, matrix, mix, theirs := folder / "theirs.gguf")
        # The program, not the library, adds the keys about the matrix.
        ours = contents(folder / mix, skip=("GGUF.", "quantize."))
        assert ours == contents(theirs, skip="GGUF."), mix


@pytest.mark.parametrize("model", ["dense", "ragged", "experts"])
def test_the_smallest_mixes_give_the_same_tensors(weigh, models, model, tmp_path):
    source, matrix = models[model] / "model.gguf", models[model] / "imatrix.gguf"
    assert_set_has_the_same_tensors(weigh, source, matrix, SLOW_TO_START, tmp_path)


@pytest.mark.parametrize("model", MODELS)
def test_every_rule_gives_the_same_types(weigh, models, model, tmp_path):
    source = models[model] / "model.gguf"
    for mix in MIXES:
        options = ["--imatrix", models[model] / "imatrix.dat"] if mix in NEED_IMATRIX else []
        log = llama_quantize("--dry-run", *options, source, mix)
        rows = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size.*?(?:\((\w+)\))?$", log, re.M)
        run = weigh(
            "convert", source, tmp_path / "x.gguf", "--quant", mix, *options, "--dry-run", "--json"
        )
        ours = [(row["name"], row["type"]) for row in json.loads(run.stdout)["tensors"]]
        assert ours == [(name, (new or old).lower()) for name, old, new in rows], mix


@pytest.mark.parametrize("model", ["dense", "tied"])
@pytest.mark.parametrize(
    "line",
    [
        "Q4_0 --pure",
        "Q5_0 --pure --output-tensor-type q8_0 --token-embedding-type f16",
        "Q4_K_M --leave-output-tensor",
        "Q4_K_M --output-tensor-type bf16",
        "Q4_K_M --token-embedding-type q5_1",
        "F16 --output-tensor-type q8_0",
        r"Q4_K_M --tensor-type blk\.[0-2]\.(attn_v|ffn_down)=q8_0 --tensor-type FFN_DOWN=Q3_K",
        "Q4_K_M --tensor-type attn_v=q4_k --tensor-type token_embd=q2_k",
        "Q4_K_M --tensor-type-file {}/types.txt",
        "Q4_K_M --prune-layers 16,15 --imatrix {}/imatrix.gguf",
        "Q4_0 --imatrix {}/imatrix.dat",
        "Q4_K_S --imatrix {}/imatrix.dat --include-weights attn_v --include-weights blk.1.",
        "Q4_K_S --imatrix {}/imatrix.gguf --exclude-weights ffn_ --override-kv a=bool:true",
        "Q2_K --override-kv llama.attention.head_count_kv=int:1 --override-kv a.b=float:0.1",
        "COPY --override-kv general.name=str:a=b:c",
    ],
)
def test_options_give_the_same_file(compare, models, model, line):
    folder = models[model]
    (folder / "types.txt").write_text("attn_q=q8_0 ffn_up=iq4_nl\nattn_k=f16\n")
    compare(folder / "model.gguf", *(word.format(folder) for word in line.split()))


def test_pruning_keeps_the_weights_of_the_layers_that_stay(weigh, models, tmp_path):
    source = models["dense"] / "model.gguf"
    whole, ours, theirs = (tmp_path / f"{name}.gguf" for name in ["whole", "ours", "theirs"])
    matrix = ["--imatrix", models["dense"] / "imatrix.gguf"]
    weigh("convert", source, ours, "--quant", "q4_k_m", "--prune-layers", "5,0,8", *matrix)
    llama_quantize("--prune-layers", "5,0,8", *matrix, source, theirs, "Q4_K_M")
    assert contents(ours) == contents(theirs)

    llama_quantize(*matrix, source, whole, "Q4_K_M")
    before, after = ({entry[0]: entry[-1] for entry in contents(path)} for path in [whole, ours])
    for new, old in enumerate(layer for layer in range(17) if layer not in [0, 5, 8]):
        assert after[f"blk.{new}.attn_q.weight"] == before[f"blk.{old}.attn_q.weight"]


@pytest.mark.parametrize("mix", [["q4_0", "--pure"], ["f16"], ["q2_0"]])
def test_a_named_type_is_never_ignored(weigh, models, mix, tmp_path):
    command = ["convert", models["dense"] / "model.gguf", tmp_path / "out.gguf", "--quant", *mix]
    rows = weigh.json(*command, "--tensor-type", "attn_k=nvfp4")["tensors"]
    types = {row["name"]: row["type"] for row in rows}
    assert (types["blk.3.attn_k.weight"], types["blk.3.attn_q.weight"]) == ("nvfp4", mix[0])


@pytest.fixture(scope="module")
def measured(weigh, smollm2, tmp_path_factory):
    """SmolLM2 as a GGUF, and an importance matrix of it."""
    folder = tmp_path_factory.mktemp("smollm2")
    source, text, matrix = folder / "smol.gguf", folder / "text.txt", folder / "matrix.gguf"
    weigh("convert", smollm2, source)
    text.write_text(Path(__file__).read_text())
    command = ["llama-imatrix", "-m", source, "-f", text, "-o", matrix, "-c", "64", "-t", "1"]
    subprocess.run([*command, "--chunks", "1", "--no-ppl"], check=True, capture_output=True)
    yield source, matrix
    shutil.rmtree(folder)


def test_smollm2_in_the_smallest_mixes(weigh, measured, tmp_path):
    """Every tensor, but only its first rows: libggml takes minutes over them all."""
    source, matrix = measured
    keys, tensors = read_gguf(source)
    writer = gguf.GGUFWriter(cut := tmp_path / "cut.gguf", "llama")
    for name, (wire_type, value) in keys.items():
        if name.startswith("llama."):
            writer.add_key_value(name, value, gguf.GGUFValueType[wire_type])
    for name, (dtype, dimensions, data) in tensors.items():
        rows = np.frombuffer(data, np.uint8).reshape(*dimensions[1:], -1)
        first = rows[:2] if rows.ndim == 2 else rows
        writer.add_tensor(name, first, raw_dtype=gguf.GGMLQuantizationType[dtype])
    save(writer)
    mixes = ["IQ3_M", "IQ3_S", "IQ3_XS", *SLOW_TO_START]
    assert_set_has_the_same_tensors(weigh, cut, matrix, mixes, tmp_path)


def test_smollm2_with_a_measured_matrix(compare, weigh, smollm2, measured, tmp_path):
    source, matrix = measured
    expected = compare(source, "Q4_K_M", "--imatrix", matrix).read_bytes()
    direct = tmp_path / "direct.gguf"
    weigh("convert", smollm2, direct, "--quant", "q4_k_m", "--imatrix", matrix)
    is_same = direct.read_bytes() == expected
    assert is_same
    shutil.rmtree(tmp_path)


def test_requantizing(compare, weigh, models, tmp_path):
    once = compare(models["dense"] / "model.gguf", "Q8_0").rename(tmp_path / "once.gguf")
    refused = weigh("convert", once, tmp_path / "twice.gguf", "--quant", "q4_k_m", code=2)
    assert "--allow-requantize" in refused.stderr.decode()
    compare(once, "Q4_K_M", "--allow-requantize")


def test_a_split_source(compare, weigh, models, tmp_path):
    command = ["llama-gguf-split", "--split-max-tensors", "70"]
    source = models["dense"] / "model.gguf"
    subprocess.run([*command, source, tmp_path / "part"], check=True, capture_output=True)
    first = tmp_path / "part-00001-of-00003.gguf"
    compare(first, "Q4_K_M")
    llama_quantize("--keep-split", first, tmp_path / "theirs.gguf", "Q4_K_M")
    weigh("convert", first, tmp_path / "kept.gguf", "--quant", "q4_k_m", "--keep-split")
    for number in ["00001", "00002", "00003"]:
        ending = f"-{number}-of-00003.gguf"
        assert_same_file(tmp_path / f"kept{ending}", tmp_path / f"theirs{ending}")


def test_a_dry_run_gives_the_exact_size(weigh, models, tmp_path):
    folder, output = models["experts"], tmp_path / "out.gguf"
    command = ["convert", folder / "model.gguf", output, "--quant", "q3_k_m", "--json"]
    command += ["--imatrix", folder / "imatrix.gguf"]
    forecast = json.loads(weigh(*command, "--dry-run").stdout)["bytes"]
    assert not output.exists()
    weigh(*command)
    assert forecast == output.stat().st_size


def test_a_matrix_of_another_model_is_refused(weigh, models, tmp_path):
    source, output = models["dense"] / "model.gguf", tmp_path / "out.gguf"
    for matrix, rule in [(models["ragged"] / "imatrix.gguf", "fit"), (source, "format")]:
        run = weigh("convert", source, output, "--quant", "q4_0", "--imatrix", matrix, code=2)
        assert f"imatrix.{rule}" in run.stderr.decode() and not output.exists()


@pytest.mark.parametrize("mix", NEED_IMATRIX)
def test_a_set_is_refused_for_one_mix_without_its_matrix(weigh, models, mix, tmp_path):
    source, output = models["dense"] / "model.gguf", tmp_path / "out/{quant}.gguf"
    run = weigh("convert", source, output, "--quant", f"q8_0,{mix}", code=2)
    assert b"mix.needs_imatrix" in run.stderr and not output.parent.exists()


def test_the_matrix_is_never_replaced_by_the_output(weigh, models):
    source, matrix = models["dense"] / "model.gguf", models["dense"] / "imatrix.gguf"
    run = weigh(
        "convert", source, matrix, "--quant", "q4_0", "--imatrix", matrix, "--force", code=2
    )
    assert b"output.is_input" in run.stderr


def write_named(path, arch, shapes, **keys):
    """A model of 16 layers with just these matrices."""
    writer = gguf.GGUFWriter(path, arch)
    keys = {"block_count": 16, "context_length": 64, "embedding_length": 256} | keys
    for key, value in keys.items():
        writer.add_key_value(f"{arch}.{key}", value, gguf.GGUFValueType.UINT32)
    writer.add_head_count(8)
    writer.add_layer_norm_rms_eps(1e-5)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.standard_normal(shape).astype(np.float32))
    save(writer)
    return path


SPARED = """ffn_gate_tid2eid engram_gate conv2d_spatial conv_dw indexer.k_proj indexer.q_proj
    a.rvq.codebook mm.a.code_embd""".split()


@pytest.mark.parametrize(
    "line",
    [
        "Q4_K_M",
        "MXFP4_MOE",
        "Q4_K_M --token-embedding-type q8_0 --tensor-type token_embd=q4_0",
        "Q4_0 --pure --tensor-type attn_k_b=q8_0",
        "Q8_0 --tensor-type attn_k_b=f8_e4m3",
    ],
)
def test_newer_names_give_the_same_file(compare, tmp_path, line):
    names = ["token_embd", "per_layer_token_embd", "output", "a.conv1d.0", "a.gen.wav.quant.0"]
    names += [f"blk.{n}.{'attn_v' if n % 4 == 3 else 'attn_qkv_gate'}" for n in range(16)]
    names += [f"blk.0.{name}" for name in [*SPARED, "a.conv1d.0", "ffn_up_chexps"]]
    shapes = {f"{name}.weight": (2, 256) for name in names}
    shapes |= {f"blk.1.{name}.weight": (3, 2, 256) for name in ["attn_k_b", "ffn_up_exps"]}
    compare(write_named(tmp_path / "in.gguf", "llama", shapes), *line.split())


def test_rules_for_one_architecture_are_those_in_the_source(weigh, tmp_path):
    """llama-quantize loads these only with many keys of their own, so its rules are read."""
    source = Path(os.environ["LLAMA_CPP_SOURCE"]) / "src"
    names = dict(
        re.findall(r'\{ (LLM_ARCH_\w+), +"(.+?)"', (source / "llama-arch.cpp").read_text())
    )
    text = (source / "llama-quant.cpp").read_text()
    blocks = re.findall(r"if \((arch == [^{]*?)\) \{\n( +quantize &=.*?)\}", text, re.S)
    expected = {
        names[arch]: dict.fromkeys(re.findall(r'"(.+?)"', body), "f32")
        for condition, body in blocks
        for arch in re.findall(r"LLM_ARCH_\w+", condition)
    }
    expected["glm5-next"] |= dict.fromkeys(["attn_q_a", "attn_q_b", "nextn.eh_proj"], "q8_0")
    expected["muse-spark"] = dict.fromkeys(["ffn_latent", "attn_gate.weight"], "q8_0")
    assert len(expected) == 10
    for arch, marks in expected.items():
        types = {m if m.endswith("weight") else f"{m}x.weight": t for m, t in marks.items()}
        for name, wanted in [(arch, types), ("other", dict.fromkeys(types, "q4_0"))]:
            model = write_named(tmp_path / "in.gguf", name, dict.fromkeys(types, (2, 256)))
            plan = weigh.json("convert", model, tmp_path / "o.gguf", "--quant", "q4_0", "--dry-run")
            assert {row["name"]: row["type"] for row in plan["tensors"]} == wanted, arch


@pytest.mark.parametrize("mix", ["q4_k_m", "q4_0", "iq4_xs"])
def test_an_expert_with_zero_importances_has_them_alike(weigh, tmp_path, mix):
    name = "blk.9.ffn_up_exps.weight"
    source, results = write_named(tmp_path / "in.gguf", "llama", {name: (3, 2, 256)}), []
    for unvisited in [0, 1]:
        sums = np.full((3, 256), 7, np.float32)
        sums[1] = unvisited
        entry = struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, sums.size)
        dataset = struct.pack("<ii17s", 1, 17, b"/home/ann/own.txt")
        (tmp_path / "m.dat").write_bytes(struct.pack("<i", 1) + entry + sums.tobytes() + dataset)
        weigh("convert", source, output := tmp_path / f"{unvisited}.gguf", "--quant", mix,
              "--imatrix", tmp_path / "m.dat")  # fmt: skip
        results.append({entry[0]: entry[-1] for entry in contents(output)})
    assert results[0] == results[1]
    recorded = [results[0][f"quantize.imatrix.{key}"] for key in ["file", "dataset"]]
    assert recorded == ["m.dat", "own.txt"]


def test_a_bare_parameter_keeps_its_type(weigh, tmp_path):
    writer = gguf.GGUFWriter(source := tmp_path / "in.gguf", "wan")
    for name in ["q.weight", "modulation"]:
        writer.add_tensor(name, np.ones((6, 256), np.float32))
    save(writer)
    report = weigh.json("convert", source, tmp_path / "out.gguf", "--quant", "q4_k_m")
    assert [row["type"] for row in report["tensors"]] == ["q4_k", "f32"]
