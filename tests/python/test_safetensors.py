"""The drop-in interface, against safetensors itself."""

import gc
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt

TORCH_TYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()
SHAPES = [(3, 4), (0, 2), (1,), (2, 1, 6)]


def raw(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.flatten().view(torch.uint8).tolist()


def every_type():
    torch.manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), 'é "\n': torch.ones(2)}
    for name in TORCH_TYPES:
        dtype = getattr(torch, name)
        for shape in SHAPES:
            size = (*shape[:-1], shape[-1] * dtype.itemsize)
            codes = torch.randint(2 if name == "bool" else 256, size, dtype=torch.uint8)
            tensors[f"{name}{shape}"] = codes.view(dtype)
    return tensors


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_torch_bytes_and_values_equal_upstreams(tmp_path, metadata):
    tensors, ours, theirs = every_type(), tmp_path / "ours", tmp_path / "theirs"
    wt.save_file(tensors, ours, metadata)
    safetensors.torch.save_file(tensors, theirs, metadata)
    assert ours.read_bytes() == theirs.read_bytes() == wt.save(tensors, metadata)
    for loaded in wt.load_file(theirs), wt.load(theirs.read_bytes()):
        assert {k: raw(v) for k, v in loaded.items()} == {k: raw(v) for k, v in tensors.items()}
    with wb.safe_open(theirs, "pt") as a, safetensors.safe_open(theirs, "pt") as b:
        assert (a.keys(), a.metadata()) == (b.keys(), b.metadata())
        for name in a.keys():
            one, other = a.get_slice(name), b.get_slice(name)
            assert (one.get_dtype(), one.get_shape()) == (other.get_dtype(), other.get_shape())
    assert dict(wb.deserialize(ours.read_bytes())) == dict(
        safetensors.deserialize(ours.read_bytes())
    )


def test_numpy_bytes_equal_upstreams():
    arrays = wn.load(wt.save({k: v for k, v in every_type().items() if "float4" not in k}))
    assert arrays["bfloat16(1,)"].dtype == ml_dtypes.bfloat16
    assert arrays["float8_e4m3fn(1,)"].dtype == ml_dtypes.float8_e4m3fn
    arrays["big-endian"] = np.arange(5, dtype=">i4")
    assert wn.save(arrays) == safetensors.numpy.save(arrays)


def test_arrays_are_saved_by_value_whatever_their_strides():
    base = np.arange(24.0).reshape(4, 6)
    arrays = {"t": base.T, "back": base[::-1, ::2], "spread": np.broadcast_to(base[0], (3, 6))}
    for name, array in wn.load(wn.save(arrays)).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
    lazy = torch.tensor([1 + 2j]).conj()
    assert wt.load(wt.save({"z": lazy}))["z"].item() == 1 - 2j


@pytest.mark.parametrize("extension", ["safetensors", "gguf", "zt", "hrry"])
def test_the_extension_picks_the_format_and_arrays_are_owned(tmp_path, extension):
    path = tmp_path / f"m.{extension}"
    arrays = {"a": np.arange(3e6, dtype="f4").reshape(3, -1), "b": np.arange(3), "s": np.array(2.0)}
    for _ in range(2):
        wn.save_file(arrays, path, {"k": "v"})
    assert wb.open(path).format == {"hrry": "hurray"}.get(extension, extension)
    assert wb.safe_open(path, "np").metadata()["k"] == "v"
    loaded = wn.load_file(path)
    loaded.pop("a")[:] = 0
    gc.collect()
    for name, array in [*loaded.items(), *wn.load_file(path).items()]:
        assert array.flags.writeable and array.ctypes.data % 64 == 0
        np.testing.assert_array_equal(array, arrays[name], strict=True)


@pytest.mark.parametrize("framework", ["np", "pt"])
def test_slices_equal_indexing_the_whole(tmp_path, framework):
    whole, chance = np.arange(4 * 5 * 6, dtype="i2").reshape(4, 5, 6), random.Random(1)
    wn.save_file({"w": whole}, tmp_path / "w.safetensors")
    with wb.safe_open(tmp_path / "w.safetensors", framework) as file:
        lazy = file.get_slice("w")
    steps = [None, 2, 3] + ([-1, -2] if framework == "np" else [])

    def item():
        ends = [chance.choice([None, *range(-4, 5)]) for _ in range(2)]
        return chance.choice([chance.randrange(-4, 4), slice(*ends, chance.choice(steps))])

    for _ in range(300):
        index = [item() for _ in range(chance.randrange(4))]
        for extra in chance.sample([None, ...], chance.randrange(3)):
            index.insert(chance.randrange(len(index) + 1), extra)
        found = np.asarray(lazy[tuple(index)])
        np.testing.assert_array_equal(found, whole[tuple(index)], strict=True, err_msg=str(index))
    for wrong in 4, -5, (0, 0, 0, 0), slice(None, None, 0):
        with pytest.raises(wb.InvalidArgumentError):
            lazy[wrong]


@pytest.mark.parametrize("extension", ["safetensors", "zt", "hrry"])
def test_a_transformers_model_gives_the_same_logits(tmp_path, extension):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    config = LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes)
    source, target = (LlamaForCausalLM(config).to(torch.bfloat16).eval() for _ in range(2))
    tokens = torch.arange(9)[None]
    assert not torch.equal(source(tokens).logits, target(tokens).logits)
    source.save_pretrained(tmp_path / "theirs")
    converted, saved = tmp_path / f"converted.{extension}", tmp_path / f"saved.{extension}"
    wb.convert(tmp_path / "theirs", converted)
    outcome = target.load_state_dict(wt.load_file(converted), strict=False)
    assert (outcome.missing_keys, outcome.unexpected_keys) == (["lm_head.weight"], [])
    assert torch.equal(source(tokens).logits, target(tokens).logits)

    wt.save_model(source, saved)
    target = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    assert wt.load_model(target, saved) == ([], [])
    assert torch.equal(source(tokens).logits, target(tokens).logits)


def test_a_zt_stores_shared_tensors_once_and_a_tied_module_takes_them(tmp_path):
    def tied():
        layer = torch.nn.Linear(256, 256, bias=False)
        return torch.nn.Sequential(layer, layer)

    source, target, path = tied(), tied(), tmp_path / "tied.zt"
    wt.save_file(source.state_dict(), path)
    assert path.stat().st_size < 2 * source[0].weight.nbytes
    wt.load_model(target, path)
    assert torch.equal(source[0].weight, target[1].weight)
    assert source[0].weight.untyped_storage().resizable()


def test_without_that_gpu_the_error_says_so(tmp_path):
    wt.save_file({"w": torch.ones(1)}, tmp_path / "w")
    absent = torch.cuda.device_count()
    for device in f"cuda:{absent}", absent:
        with pytest.raises(wb.Error, match="no GPU is available") as caught:
            wt.load_file(tmp_path / "w", device)
        assert caught.value.rule == "cuda.no_gpu"
    with pytest.raises(wb.Error, match="no GPU is available"):
        wb._native.Cuda(absent + 64)


def test_only_tensors_that_overlap_count_as_shared(tmp_path):
    whole, module = torch.arange(8.0), torch.nn.Module()
    assert wt.load(wt.save({"a": whole[:4], "b": whole[4:]}))["b"].tolist() == [4, 5, 6, 7]
    module.register_buffer("a", whole[:5])
    module.register_buffer("b", whole[4:])
    with pytest.raises(wb.MismatchError, match="all of its storage"):
        wt.save_model(module, tmp_path / "m")
    module.register_buffer("c", whole)
    wt.save_model(module, tmp_path / "m")
    assert wb.open(tmp_path / "m").metadata == {"a": "c", "b": "c"}
