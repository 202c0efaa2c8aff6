"""Loads refuse damaged and overflowing values, and any number of tensors can be exported."""

import numpy as np
import pytest

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt

VALUES = np.random.default_rng(0).standard_normal((4, 256), dtype="f4")


def test_a_damaged_tensor_loads_only_without_digests(tmp_path):
    path = tmp_path / "m.zt"
    wn.save_file({"w": VALUES, "sound": -VALUES}, path)
    path.write_bytes(path.read_bytes().replace(VALUES[0].tobytes(), VALUES[1].tobytes()))
    for load in (
        lambda **options: wn.load_file(path, **options)["w"],
        lambda **options: wt.load_file(path, dtype="f64", **options)["w"],
        lambda **options: wn.load(path.read_bytes(), **options)["w"],
        lambda **options: wb.safe_open(path, "np", **options).get_slice("w")[:3],
        lambda **options: wb.open(path, **options)["w"].cast("f64").numpy(),
        lambda **options: wb.Model({"v": wb.open(path, **options)["w"]}).numpy(dtype="f64")["v"],
    ):
        with pytest.raises(wb.Error, match="digest"):
            load()
        assert load(digests=False)[0].tolist() == VALUES[1].tolist()
    with pytest.raises(wb.Error, match="digest"):
        wb.stats(path)
    assert wb.stats(path, digests=False)["w"]["max"] == VALUES[1:].max()
    assert np.array_equal(wb.open(path)["sound"].numpy(), -VALUES)


def test_tensors_of_several_models_load_in_their_order():
    a, b = (wb.open(wn.save({"w": np.full(2, n, "f4")}, format="zt"))["w"] for n in (1, 2))
    loaded = wb.Model({"b": b, "own": np.zeros(2), "a": a, "again": b}).numpy()
    assert [array[0] for array in loaded.values()] == [2, 0, 1, 2]


def test_a_bool_that_is_neither_is_not_viewed(tmp_path):
    path, flags = tmp_path / "m.zt", np.arange(99) % 3 == 0
    wn.save_file({"b": flags}, path)
    path.write_bytes(path.read_bytes().replace(flags.tobytes(), b"\2" * 99))
    tensor = wb.open(path, digests=False)["b"]
    for read in np.from_dlpack, wb.Tensor.view, wb.Tensor.numpy:
        with pytest.raises(wb.Error, match="neither 0 nor 1"):
            read(tensor)


def test_a_cast_that_overflows_raises():
    data = wn.save({"w": np.array([1, 70000], "f4")})
    for attempt in (
        lambda: wn.load(data, dtype="f16"),
        lambda: wt.load(data, dtype="f16"),
        lambda: wb.open(data)["w"].cast("f16").numpy(),
        lambda: wb.dequantize(np.array([70000], "f4").tobytes(), "f32", dtype="f16"),
    ):
        with pytest.raises(wb.Error, match="f16"):
            attempt()
    assert wn.load(data, dtype="f64")["w"].tolist() == [1, 70000]


def test_exports_share_one_map_and_no_writes(tmp_path):
    path = tmp_path / "m.safetensors"
    wn.save_file({f"t{n}": np.full(4, n, "f4") for n in range(300)}, path)
    model = wb.open(path)
    arrays = {name: np.from_dlpack(tensor, copy=False) for name, tensor in model.items()}
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(path)) == 1
    arrays.pop("t7")[:] = -1
    assert np.from_dlpack(model["t7"]).tolist() == [7] * 4
    assert all(array.tolist() == [int(name[1:])] * 4 for name, array in arrays.items())


@pytest.mark.parametrize("suffix", ["zt", "trit", "npz"])
def test_tensors_taken_from_a_damaged_model_get_no_fresh_digest(tmp_path, suffix):
    path, values = tmp_path / f"m.{suffix}", np.full(64, 1.5, "f4")
    wb.convert({"w": values}, path)
    path.write_bytes(path.read_bytes().replace(values.tobytes(), (values * 4).tobytes()))
    tensor = wb.open(path)["w"]
    for taken in tensor, tensor.cast("f16"):
        with pytest.raises(wb.Error, match="digest|hash|CRC"):
            wb.convert({"w": taken}, tmp_path / "out.zt")
