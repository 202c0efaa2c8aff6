"""Decoding, views, DLPack, sparse and narrow tensors, and metadata."""

import gc

import gguf
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt

VALUES = np.random.default_rng(0).standard_normal((4, 256), dtype="f4")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::weighbridge.Note")


@pytest.fixture
def path(tmp_path):
    tensors = {"w": VALUES, "half": VALUES.astype(ml_dtypes.bfloat16), "n": np.arange(3)}
    wn.save_file(tensors, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q8_0", "TQ2_0"])
def test_quantize_equals_ggufs(name):
    blocks = wb.quantize(VALUES, name)
    np.testing.assert_array_equal(blocks, gguf.quantize(VALUES, gguf.GGMLQuantizationType[name]))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(wb.dequantize(blocks, name), expected, strict=True)
    np.testing.assert_array_equal(wb.dequantize(blocks.tobytes(), name), expected.ravel())


def test_importance_moves_the_error_and_bad_shapes_are_refused():
    importance = np.where(np.arange(256) % 8 == 0, 1000, 1).astype("f4")

    def error(**options):
        back = wb.dequantize(wb.quantize(VALUES, "q4_k", **options), "q4_k")
        return ((back - VALUES)[:, ::8] ** 2).sum()

    assert error(importance=importance) < error()
    for attempt in (
        lambda: wb.quantize(VALUES[:, :100], "q4_k"),
        lambda: wb.quantize(VALUES, "q4_k", importance=importance[1:]),
        lambda: wb.quantize(VALUES, "q9"),
        lambda: wb.dequantize(bytes(143), "q4_k"),
    ):
        with pytest.raises(wb.InvalidArgumentError):
            attempt()


def test_dtype_decodes_and_casts_but_leaves_integers(tmp_path):
    blocks, path = wb.quantize(VALUES, "q4_k"), tmp_path / "q.gguf"
    quantized = wb.Tensor.from_bytes(blocks, "q4_k", VALUES.shape)
    wn.save_file({"q": quantized, "w": VALUES, "n": np.arange(3)}, path)
    stored = gguf.GGUFReader(path).tensors[0]
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    with pytest.raises(wb.Error, match="tensor 'q'.*dtype="):
        wn.load_file(path)
    assert wb.open(path)["q"].bytes() == blocks.tobytes()
    for dtype in "bf16", "bfloat16", torch.bfloat16, ml_dtypes.bfloat16:
        loaded = wt.load_file(path, dtype=dtype)
        assert torch.equal(loaded["q"], expected.bfloat16())
        assert torch.equal(loaded["w"], torch.from_numpy(VALUES).bfloat16())
        assert loaded["n"].dtype == torch.int64
    lazy = wb.safe_open(path, "pt", dtype="f32").get_slice("q")
    assert lazy.get_dtype() == "F32" and torch.equal(lazy[1:, 3:9], expected[1:, 3:9])
    with pytest.raises(ValueError, match="float type"):
        wn.load_file(path, dtype=np.int8)


def test_a_view_is_read_only_and_outlives_its_file(path):
    with wb.open(path) as model:
        view, again = model["w"].view(), model["w"].view()
    with pytest.raises(wb.Error, match="closed"):
        model["w"]
    assert np.shares_memory(view, again)
    del model, again
    wn.save_file({"w": VALUES * 2}, path)
    path.unlink()
    gc.collect()
    np.testing.assert_array_equal(view, VALUES)
    with pytest.raises(ValueError):
        view[0, 0] = 1
    with pytest.raises(ValueError):
        view.flags.writeable = True


def test_dlpack_outlives_its_file_and_a_write_stays_private(path):
    with wb.open(path) as model:
        half, array = torch.from_dlpack(model["half"]), np.from_dlpack(model["w"], copy=False)
        legacy = torch.from_dlpack(model["n"].__dlpack__())
        model["w"].__dlpack__(max_version=(1, 0))
        cast = model["half"].cast("f32")
    del model
    gc.collect()
    assert torch.equal(half, torch.from_numpy(VALUES).bfloat16()) and legacy.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(array, VALUES)
    assert torch.equal(torch.from_dlpack(cast), half.float())
    with pytest.raises(BufferError):
        cast.__dlpack__(copy=False)
    half.zero_()
    assert wt.load_file(path)["half"].any()


def test_a_dropped_export_unmaps_its_file(path):
    def maps():
        gc.collect()
        with open("/proc/self/maps") as listing:
            return listing.read().count(str(path))

    used, unused = np.from_dlpack(wb.open(path)["w"]), wb.open(path)["w"].__dlpack__()
    assert maps() == 2
    del used, unused
    assert maps() == 0


@pytest.mark.parametrize("extension", ["zt", "hrry"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_tensors_cross_between_scipy_and_torch(tmp_path, extension, layout):
    dense, path = np.where(VALUES > 1, VALUES, 0), tmp_path / f"s.{extension}"
    dense[1] = 0
    from_torch = torch.from_numpy(dense).to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    wn.save_file({"a": scipy.sparse.coo_array(dense).asformat(layout), "b": from_torch}, path)
    stored = "coo" if layout == "coo" else "csr"
    for tensor in wb.open(path).values():
        assert tensor.scipy().format == stored
        assert tensor.torch().layout == getattr(torch, f"sparse_{stored}")
        for found in tensor.scipy().toarray(), tensor.torch().to_dense(), tensor.numpy():
            np.testing.assert_array_equal(found, dense)
    assert wt.load_file(path, dtype="f16")["a"].dtype == torch.float16


def test_sparse_duplicates_add_up_and_bad_indices_are_refused():
    twice = scipy.sparse.coo_array(([2**60, 1], ([1, 1], [0, 0])), shape=(2, 2))
    assert wb.Tensor(twice).numpy().tolist() == [[0, 0], [2**60 + 1, 0]] and twice.nnz == 2
    assert wb.Tensor(scipy.sparse.csr_array((2, 3))).torch().to_dense().shape == (2, 3)
    outside = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    with pytest.raises(wb.Error) as caught:
        wb.Tensor(outside)
    assert caught.value.rule == "index.range"


@pytest.mark.parametrize("name", "int4 uint4 int2 uint2 float4_e2m1fn float6_e3m2fn".split())
def test_narrow_types_unpack_to_what_the_library_decodes(name):
    array = np.clip(VALUES * 3, -8, 7).astype("i1").astype(getattr(ml_dtypes, name))
    tensor = wb.Tensor(array)
    assert tensor.nbytes < array.nbytes
    for found in tensor.numpy(), tensor.cast("f32").numpy():
        np.testing.assert_array_equal(found.astype("f4"), array.astype("f4"))


def test_bits_load_as_bools(tmp_path):
    flags = VALUES[:3, :3] > 0
    wn.save_file({"b": flags}, tmp_path / "b.hrry")
    np.testing.assert_array_equal(wn.load_file(tmp_path / "b.hrry")["b"], flags, strict=True)
    assert torch.equal(wt.load_file(tmp_path / "b.hrry")["b"], torch.from_numpy(flags))


def test_metadata_keeps_its_values_and_gets_llama_cpps_widths(tmp_path):
    keys = {"n": 7, "neg": -1, "big": 2**40, "x": 0.5, "y": 0.1, "on": True, "ids": [1, 2]}
    keys |= {"words": ["a", "é"], "small": np.uint8(3), "eps": np.float32(0.25)}
    wn.save_file({"w": VALUES}, tmp_path / "m.gguf", keys)
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert " ".join(fields[key].types[-1].name for key in keys) == (
        "UINT32 INT32 UINT64 FLOAT32 FLOAT64 BOOL INT32 STRING UINT8 FLOAT32"
    )
    keys |= {"nested": {"a": [1, "b", None], "raw": b"\xff"}}
    for format in "gguf", "safetensors", "zt":
        assert wb.open(wn.save({"w": VALUES}, keys, format=format)).metadata == keys
    with pytest.raises(wb.InvalidArgumentError, match="huge"):
        wn.save({}, {"huge": 2**64})
