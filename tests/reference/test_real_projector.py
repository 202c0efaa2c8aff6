"""A published vision model, through our two files and llama.cpp's own command."""

import pytest
import tiny_models as tiny

SIDE = 64


@pytest.mark.parametrize(("colour", "pixel"), [("red", (220, 10, 10))])
def test_smolvlm_names_the_colour_of_a_picture(weigh, tmp_path, colour, pixel):
    folder = tiny.download("HuggingFaceTB/SmolVLM-256M-Instruct")
    weigh("convert", folder, model := tmp_path / "m.gguf", "--quant", "q8_0", "--no-sync")
    picture = tmp_path / "plain.ppm"
    picture.write_bytes(f"P6 {SIDE} {SIDE} 255\n".encode() + bytes(pixel) * SIDE * SIDE)
    # Its own setting would enlarge the picture to seventeen tiles, which takes minutes.
    projector = tmp_path / "mmproj-m.gguf"
    weigh("meta", projector, "--set", "clip.vision.preproc_image_size=512", "--in-place")
    question = ["--image", picture, "-p", "What colour is this image?", "--temp", "0", "-n", "12"]
    answer = tiny.run("llama-mtmd-cli", "-m", model, "--mmproj", projector, *question, "-t", "1")
    assert colour in answer.lower()
