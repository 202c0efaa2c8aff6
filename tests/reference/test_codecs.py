"""Every codec against libggml, PyTorch or NumPy, on each code path that this CPU has."""

import functools

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from bench import codec_peers as peers

# Three K-quant blocks, so that batches of blocks straddle rows.
WIDTH = 768


def encode(name, values, importance=None, path=""):
    return np.frombuffer(
        peers.transcode("encode", name, values, importance, path=path).stdout, np.uint8
    )


def decode(name, data, path=""):
    return np.frombuffer(peers.transcode("decode", name, data, path=path).stdout, np.float32)


def assert_same_floats(ours, theirs):
    """Bit for bit, but for which NaN it is."""
    is_nan = np.isnan(theirs)
    np.testing.assert_array_equal(np.isnan(ours), is_nan)
    np.testing.assert_array_equal(ours.view(np.uint32)[~is_nan], theirs.view(np.uint32)[~is_nan])


@functools.cache
def real_rows():
    """Some rows of every matrix of SmolLM2."""
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with safe_open(file, "pt") as model:
        slices = [model.get_slice(name) for name in sorted(model.keys())]
        parts = [part[:8].float().flatten() for part in slices if len(part.get_shape()) == 2]
    return torch.cat(parts).numpy().reshape(-1, WIDTH)


def edge_rows(seed, exponents):
    """Awkward shapes, each at every one of the magnitudes 10 ** `exponents`."""
    random = np.random.default_rng(seed)

    def normal():
        return random.standard_normal(WIDTH)

    def per_group(values):
        return np.repeat(values[: WIDTH // 16], 16)

    rows = [np.zeros(WIDTH), -np.zeros(WIDTH), np.copysign(0, normal())]
    for exponent in exponents:
        shapes = [
            normal(),
            np.ones(WIDTH),
            -np.ones(WIDTH),
            per_group(normal()),
            np.sign(normal()),
            np.abs(normal()),
            -np.abs(normal()),
            np.round(normal() * 4) / 2,
            np.linspace(-1, 1, WIDTH),
            1 + 1e-6 * normal(),
            -1 + 1e-7 * normal(),
            normal() * (random.random(WIDTH) < 0.05),
            normal() * np.where(random.random(WIDTH) < 0.01, 1000, 1),
            normal() * per_group(10.0 ** random.integers(-8, 1, WIDTH)),
            normal() * np.repeat(random.random(WIDTH // 32) < 0.5, 32),
        ]
        rows += [shape * 10.0**exponent for shape in shapes]
    limit = np.finfo(np.float32).max
    return np.clip(rows, -limit, limit).astype(np.float32)


def importances(seed):
    """Ordinary ones, and ones with dead columns, dead groups and a vast range."""
    random = np.random.default_rng(seed)
    ordinary = random.lognormal(0, 1.5, WIDTH)
    harsh = random.lognormal(0, 6, WIDTH) * (random.random(WIDTH) < 0.7)
    harsh[64:128] = 0
    return [ordinary.astype(np.float32), harsh.astype(np.float32)]


def assert_encodes_like_libggml(name, rows, importance):
    theirs = peers.ggml_encoder(name, rows, importance)().reshape(len(rows), -1)
    for path in peers.simd_paths():
        ours = encode(name, rows, importance, path).reshape(theirs.shape)
        differing = np.flatnonzero((ours != theirs).any(axis=1))
        assert differing.tolist() == [], f"these rows differ with {path}"


@pytest.mark.parametrize(("name", "weighted"), peers.ENCODERS)
def test_real_weights_encode_like_libggml(name, weighted):
    rows = real_rows()[:: 16 if name in peers.LATTICE else 2].copy()
    assert_encodes_like_libggml(name, rows, importances(0)[0] if weighted else None)


@pytest.mark.parametrize(("name", "weighted"), peers.ENCODERS)
def test_edge_rows_encode_like_libggml(name, weighted):
    exponents = [-44, -41, -39, -37, -30, -22, -19, -15, -12, -8, -7, -5, -2, 0, 3, 5, 7]
    # libggml's lattice encoders abort once their sums overflow.
    if name not in peers.LATTICE:
        exponents += [9, 12, 18, 19, 25, 36, 38, 38.5]
    rows = edge_rows(2, exponents)
    if name == "iq3_s":
        rows = with_zero_groups_last(rows)
    for importance in importances(1) if weighted else [None]:
        assert_encodes_like_libggml(name, rows, importance)


def with_zero_groups_last(rows):
    groups = rows.reshape(-1, 8, 32)
    order = np.argsort(~groups.any(axis=2), axis=1, kind="stable")
    return np.take_along_axis(groups, order[:, :, None], axis=1).reshape(rows.shape)


def test_iq3_s_survives_the_zero_groups_that_libggml_does_not():
    rows = real_rows()[:8].copy()
    rows.reshape(-1, 256)[:, :32] = 0

    def relative_error(data):
        return np.linalg.norm(peers.ggml_decoder("iq3_s", data)() - rows.ravel()) / np.linalg.norm(
            rows
        )

    assert relative_error(encode("iq3_s", rows)) < 0.2
    assert relative_error(peers.ggml_encoder("iq3_s", rows, None)()) > 1


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_scales_round_like_libggml_at_every_power_of_two(name):
    steps = np.r_[-300, -70:2]
    peaks = (np.ldexp(np.float32(1), np.arange(-140, 128)).view(np.int32)[:, None] + steps).ravel()
    peaks = np.r_[peaks.astype(np.int32).view(np.float32), np.arange(1, 6000) * 6 / 4096]
    rows = (peaks[:, None] * np.linspace(-1, 1, 64)).astype(np.float32)
    assert_encodes_like_libggml(name, rows, None)


def float_patterns():
    """Every 16-bit head, with the tails that decide a rounding."""
    tails = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.array(tails, np.uint32)
    return bits.view(np.float32)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_casts_round_and_keep_nan_like_libggml(name):
    assert_encodes_like_libggml(name, float_patterns(), None)


@pytest.mark.parametrize("name", peers.GGML_TYPES | peers.DECODE_ONLY)
def test_any_bytes_decode_like_libggml(name):
    data = np.random.default_rng(3).integers(0, 256, peers.byte_len(name, 1 << 19), np.uint8)
    theirs = peers.ggml_decoder(name, data)()
    for path in peers.simd_paths():
        assert_same_floats(decode(name, data, path), theirs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("f8_e4m3", torch.float8_e4m3fn),
        ("f8_e5m2", torch.float8_e5m2),
        ("f8_e4m3fnuz", torch.float8_e4m3fnuz),
        ("f8_e5m2fnuz", torch.float8_e5m2fnuz),
        ("f8_e8m0", torch.float8_e8m0fnu),
    ],
)
def test_eight_bit_floats_cast_like_torch(name, dtype):
    values, codes = float_patterns().ravel(), np.arange(256, dtype=np.uint8)
    for path in peers.simd_paths():
        theirs = torch.from_numpy(values).to(dtype).view(torch.uint8).numpy()
        np.testing.assert_array_equal(encode(name, values, path=path), theirs)
        theirs = torch.from_numpy(codes).view(dtype).float().numpy()
        assert_same_floats(decode(name, codes, path), theirs)


@pytest.mark.parametrize("name", ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f64"])
def test_wide_types_decode_like_numpy(name):
    data = np.random.default_rng(4).integers(0, 256, 8 * 1001, np.uint8)
    with np.errstate(all="ignore"):
        theirs = data.view(f"<{name[0]}{int(name[1:]) // 8}").astype(np.float32)
    for path in peers.simd_paths():
        assert_same_floats(decode(name, data, path), theirs)


@pytest.mark.parametrize(("name", "size"), [("q2_0", 64), ("q2_0_128", 128)])
def test_q2_0_follows_its_formula(name, size):
    """libggml lacks Fucina's longer blocks."""
    blocks = np.r_[real_rows()[::8], edge_rows(5, [-30, -7, 0, 1])].reshape(-1, size)
    scale = np.abs(blocks).max(axis=1, keepdims=True)
    position = blocks * np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    codes = (1 + np.sign(position) * (np.abs(position) >= 0.5)).astype(np.uint8)
    packed = (codes.reshape(len(blocks), -1, 4) << [0, 2, 4, 6]).sum(axis=2).astype(np.uint8)
    expected = np.c_[scale.astype(np.float16).view(np.uint8), packed].ravel()
    values = ((codes.astype(np.float32) - 1) * scale.astype(np.float16)).ravel()
    for path in peers.simd_paths():
        np.testing.assert_array_equal(encode(name, blocks, path=path), expected)
        assert_same_floats(decode(name, expected, path), values)


def test_an_unknown_code_path_is_an_error():
    with pytest.raises(RuntimeError, match=r"(?s)WEIGHBRIDGE_SIMD is 'mmx'.*one of: scalar"):
        decode("f32", np.zeros(4, np.uint8), "mmx")
