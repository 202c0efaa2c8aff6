"""KL divergence against size, for llama.cpp's mixes and for ours.

    python -m bench.quality MODEL/ --work DIR --calibrate-on A.txt --judge-on B.txt C.txt

Stock `llama-perplexity` measures each file's mean divergence from the unquantized model. The peer
is each mix with `llama-imatrix`'s matrix from the same text. `weigh` writes that file too, since it
has `llama-quantize`'s tensors. Whatever is in DIR already is used again.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from bench.common import weigh

CONTEXT = 512
WEIGH = weigh()
PEER = "llama.cpp"
#: Each method's flags. They are given a mix, its size, and the files of statistics.
METHODS = {
    PEER: "--quant {mix} --imatrix {imatrix}",
    "quant+calibration": "--quant {mix} --calibration {calibration}",
    "size+calibration": "--size {size} --calibration {calibration}",
    "size+imatrix": "--size {size} --imatrix {imatrix}",
    "plain": "--quant {mix}",
    "size": "--size {size}",
}


def output_of(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work
        self.work.mkdir(parents=True, exist_ok=True)
        self.base = self.work / "base.gguf"
        self.imatrix, self.calibration = self.work / "imatrix.gguf", self.work / "calibration.gguf"
        self.log = self.work / "results.json"
        self.results: dict[str, Any] = json.loads(self.log.read_text()) if self.log.exists() else {}
        self.llama = ["-c", CONTEXT, "-b", CONTEXT, "-t", options.threads]

    def record(self, name: str, result: dict[str, Any]) -> None:
        self.results[name] = result
        self.log.write_text(json.dumps(self.results, indent=1))

    def make(self, path: Path, *command: object) -> None:
        """Runs `command` unless its output is there, and records its time and peak memory."""
        if not path.exists():
            said = output_of("time", "-f", "took %e s, %U s, %M KiB", *command)
            seconds, processor, peak = re.findall(r"took (\S+) s, (\S+) s, (\d+) KiB", said)[-1]
            cost = {"seconds": float(seconds), "processor": float(processor)}
            self.record(path.name, cost | {"peak MiB": int(peak) >> 10})

    def prepare(self) -> None:
        model, text, tokens = self.options.model, self.options.calibrate_on, self.options.tokens
        self.make(self.base, *WEIGH, "convert", model, self.base, "--dtype", "f16", "--no-sync")
        if any("calibration" in method for method in self.options.methods):
            flags = ["--text", text, "--tokens", tokens]
            calibrate = [sys.executable, "-m", "weighbridge", "calibrate"]
            self.make(self.calibration, *calibrate, model, self.calibration, *flags)
        flags = ["-f", text, "--chunks", tokens // CONTEXT, "--no-ppl", *self.llama]
        self.make(self.imatrix, "llama-imatrix", "-m", self.base, "-o", self.imatrix, *flags)
        for test in self.options.judge_on:
            flags = ["-f", test, "--chunks", self.options.chunks, *self.llama]
            logits = self.work / f"{test.stem}.logits"
            self.make(
                logits, "llama-perplexity", "-m", self.base, "--kl-divergence-base", logits, *flags
            )

    def divergence(self, model: Path, test: Path) -> float:
        flags = ["--kl-divergence-base", self.work / f"{test.stem}.logits", "--kl-divergence"]
        said = output_of("llama-perplexity", "-m", model, *flags, *self.llama)
        return float(re.findall(r"Mean +KLD: +(\S+)", said)[0])

    def judge(self, mix: str, method: str) -> dict[str, Any]:
        name, path = f"{mix} {method}", self.work / "judged.gguf"
        if name not in self.results:
            size = self.judge(mix, PEER)["bytes"] if "{size}" in METHODS[method] else 0
            words = {
                "mix": mix,
                "size": size,
                "imatrix": self.imatrix,
                "calibration": self.calibration,
            }
            flags = [word.format(**words) for word in METHODS[method].split()]
            started = time.monotonic()
            output_of(*WEIGH, "convert", self.options.model, path, *flags, "--force", "--no-sync")
            result = {"seconds": round(time.monotonic() - started, 1), "bytes": path.stat().st_size}
            each = [self.divergence(path, test) for test in self.options.judge_on]
            self.record(name, result | {"divergences": each})
            path.unlink()
        return dict(self.results[name])


def plot(curves: dict[str, list[dict[str, Any]]], title: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    axes = pyplot.figure(figsize=(6, 4), layout="constrained").gca()
    for method, points in curves.items():
        means = [sum(it["divergences"]) / len(it["divergences"]) for it in points]
        label = (
            "llama-quantize --imatrix"
            if method == PEER
            else "weigh --" + method.replace("+", " --")
        )
        axes.plot([it["bytes"] / 1e6 for it in points], means, "o-", label=label)
    axes.set(yscale="log", xlabel="Size (MB)", ylabel="Mean KL divergence", title=title)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    pyplot.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--calibrate-on", type=Path, required=True)
    parser.add_argument("--judge-on", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=16_384, help="of calibration")
    parser.add_argument("--chunks", type=int, default=6, help="of each text that judges")
    parser.add_argument("--mixes", nargs="*", default=["iq2_m", "q3_k_m", "q4_k_m"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS][:4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="an SVG or PNG to write; it needs matplotlib")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    study = Study(options)
    study.prepare()
    curves: dict[str, list[dict[str, Any]]] = {method: [] for method in options.methods}
    for mix in options.mixes:
        for method, points in curves.items():
            own, peer = study.judge(mix, method), study.judge(mix, PEER)
            ratios = [a / b for a, b in zip(own["divergences"], peer["divergences"], strict=True)]
            each = ", ".join(
                f"{a:.4f} ({b:.2f})" for a, b in zip(own["divergences"], ratios, strict=True)
            )
            size, mean = own["bytes"] / peer["bytes"], sum(ratios) / len(ratios)
            print(f"{mix:8}{method:19} size {size:.4f}, divergence {mean:.2f}: {each}", flush=True)
            points.append(own)
    if options.plot:
        plot(curves, options.title, options.plot)


if __name__ == "__main__":
    main()
