"""`--size` and `--bpw` on odd models. `tests/python/test_calibrate.py` has them with statistics."""

import gguf_file
import tiny_models as tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512}


def test_a_saved_choice_may_name_what_no_mix_changes(weigh, tmp_path):
    folder, rules = tiny.build("gemma4", tmp_path / "model"), tmp_path / "types.txt"
    weigh("convert", folder, sized := tmp_path / "a.gguf", "--bpw", 7.5)
    rules.write_bytes(
        weigh("convert", folder, tmp_path / "x.gguf", "--bpw", 7.5, "--dry-run").stdout
    )
    assert b"per_layer_model_proj" in rules.read_bytes()
    weigh(
        "convert",
        folder,
        named := tmp_path / "b.gguf",
        "--quant",
        "q8_0",
        "--tensor-type-file",
        rules,
    )
    assert gguf_file.read(named)[1] == gguf_file.read(sized)[1]


def test_side_files_in_the_envelope_count(weigh, tmp_path):
    folder = tiny.build("llama", tmp_path / "model", **WIDE)
    report = weigh.json("convert", folder, tmp_path / "a.gguf", "--raw", "--size", "900KB")
    assert 800_000 < report["bytes"] <= 900_000


def test_ternary_weights_stay_ternary(weigh, tmp_path):
    folder = tiny.build("bitnet", tmp_path / "model", **WIDE)
    weigh("convert", folder, path := tmp_path / "a.gguf", "--bpw", 3.4)
    assert gguf_file.read(path)[1]["blk.0.ffn_up.weight"][0] == "TQ2_0"


def test_a_quantized_source_needs_consent(weigh, tmp_path):
    folder = tiny.build("llama", tmp_path / "model", **WIDE)
    weigh("convert", folder, source := tmp_path / "q8.gguf", "--quant", "q8_0")
    command = ["convert", source, tmp_path / "a.gguf", "--bpw", 5]
    assert b"--allow-requantize" in weigh(*command, code=2).stderr
    assert 4.95 < weigh.json(*command, "--allow-requantize")["bits_per_weight"] <= 5
