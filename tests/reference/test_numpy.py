""".npy and .npz, against NumPy in both directions."""

import io
import zipfile

import numpy as np
import pytest
import safetensors.numpy

CODES = "b1 u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8 c16".split()


def noise(code, *shape):
    dtype = np.dtype(code)
    count = int(np.prod(shape)) * dtype.itemsize
    top = 2 if code.endswith("b1") else 256
    return (
        np.random.default_rng(count)
        .integers(top, size=count, dtype="u1")
        .view(dtype)
        .reshape(shape)
    )


def assert_same(found, expected):
    expected = expected.astype(expected.dtype.newbyteorder("<"))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_type_order_and_byte_order(weigh, tmp_path, save):
    arrays = {
        f"{code}/{ends}/{order}": np.asarray(noise(sign + code, 3, 4, 5), order=order)
        for code in CODES
        for ends, sign in [("little", "<"), ("big", ">")]
        for order in "CF"
    }
    arrays |= {"scalar": noise("f4"), "empty": noise("f4", 0, 3), "größe": noise("f4", 700, 500).T}
    others = {"words": np.array(["a"]), "objects": np.array([{}]), "records": np.zeros(1, "i1,f4")}
    save(tmp_path / "in.npz", **arrays, **others)
    assert (
        b"npy.dtype" in weigh("convert", tmp_path / "in.npz", tmp_path / "out.npz", code=2).stderr
    )
    allowed = ["--allow-loss", "unreadable_tensors"]
    done = weigh("convert", tmp_path / "in.npz", tmp_path / "out.npz", *allowed)
    assert b"words, objects, records" in done.stderr
    save(tmp_path / "in.npz", **arrays)
    assert b"unchecked" not in weigh("verify", tmp_path / "in.npz").stdout
    weigh("verify", tmp_path / "out.npz")
    assert zipfile.ZipFile(tmp_path / "out.npz").testzip() is None
    found = np.load(tmp_path / "out.npz")
    assert found.files == list(arrays)
    for name, array in arrays.items():
        assert_same(found[name], array)
    piped = weigh("convert", tmp_path / "in.npz", "-", "--format", "npz").stdout
    assert piped == (tmp_path / "out.npz").read_bytes()


def test_zip64_directories_and_empty_archives(weigh, tmp_path, monkeypatch):
    arrays = {"a": noise("f4", 9), "b": noise("i8", 2, 3)}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(tmp_path / "in.npz", **arrays)
    assert b"PK\x06\x06" in (tmp_path / "in.npz").read_bytes()
    weigh("convert", tmp_path / "in.npz", tmp_path / "out.safetensors")
    for name, found in safetensors.numpy.load_file(tmp_path / "out.safetensors").items():
        assert_same(found, arrays.pop(name))
    assert not arrays
    np.savez(tmp_path / "empty.npz")
    weigh("convert", tmp_path / "empty.npz", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz").files == []


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_is_written_with_numpys_bytes(weigh, tmp_path, version):
    shapes = [(), (5,), (0, 2), (12, 3), *((1,) * rank for rank in range(12, 17))]
    for shape, code in zip(shapes, CODES[::-1], strict=False):
        array = noise(code, *shape)
        with open(tmp_path / "in.npy", "wb") as file:
            np.lib.format.write_array(file, array.copy(order="F"), version)
        weigh("convert", tmp_path / "in.npy", tmp_path / "out.npy", "--force")
        assert (tmp_path / "out.npy").read_bytes() == saved(array)


def test_cat_writes_slices_of_any_order(weigh, tmp_path):
    array, source, output = noise("i4", 4, 5, 6), tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(source, np.asfortranarray(array))
    weigh("cat", source, "tensor", "-o", output)
    assert output.read_bytes() == saved(array)
    weigh("cat", source, "tensor", "-o", output, code=2)
    weigh("cat", source, "tensor", "--slice", "1:3,-1", "-o", output, "--force")
    assert output.read_bytes() == saved(array[1:3, -1])
    weigh("cat", source, "tensor", "--slice", "0", "-o", source, "--force", code=2)
    assert_same(np.load(source), array)
