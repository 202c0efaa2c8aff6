"""Asks a published vision model, through our two files, for the colour of a plain picture.

    PYTHONPATH=tests WEIGH=target/debug/weigh python tests/reference/name_a_colour.py

conda-forge's `llama-mtmd-cli` takes minutes for it, so CI only holds that projector to the
reference's, in `test_projector.py`.
"""

import sys
import tempfile
from pathlib import Path

import tiny_models as tiny
from conftest import Weigh, required_path

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A wide picture is cut into fewer tiles.
WIDTH, HEIGHT, RED = 256, 64, bytes([220, 10, 10])


def main():
    with tempfile.TemporaryDirectory() as work:
        model, projector, picture = (Path(work, it) for it in ("m.gguf", "mmproj-m.gguf", "a.ppm"))
        Weigh(required_path("WEIGH"))("convert", tiny.download(SMOLVLM), model, "--quant", "q8_0")
        picture.write_bytes(f"P6 {WIDTH} {HEIGHT} 255\n".encode() + RED * WIDTH * HEIGHT)
        question = ["--image", picture, "-p", "What colour is this image?", "--temp", 0, "-n", 12]
        flags = ["-m", model, "--mmproj", projector, "-t", 1, "--no-warmup"]
        answer = tiny.run("llama-mtmd-cli", *flags, *question)
    print(answer.strip())
    sys.exit("red" not in answer.lower())


if __name__ == "__main__":
    main()
