"""Merges small models with mergekit, compares `weigh merge` with that, and stores what CI checks.

mergekit needs an environment of its own:

    python -m venv --system-site-packages ENV && ENV/bin/pip install mergekit==0.1.5
    WEIGH=... PYTHONPATH=tests python tests/reference/rerun_mergekit.py ENV/bin/mergekit-yaml

Results agree only to rounding, so each tensor is stored as its product with a seeded one.
"""

import json
import sys
import tempfile
from pathlib import Path

import catalog
import tiny_models as tiny
import torch
from conftest import Weigh, required_path

RECORD = Path(__file__).with_name("mergekit.json")
ROW = catalog.Row("LlamaForCausalLM", catalog.text(), "llama-bpe")
#: The method, and each model's weight.
CASES = {
    "linear": {"a": 1.0, "b": 3.0, "base": -0.5},
    "slerp": {"a": 0.7, "b": 0.3},
    "task_arithmetic": {"a": 0.8, "b": -0.4},
}


def build_models(home: Path) -> Path:
    """`base`, and the fine-tunes `a` and `b`, whose norms stay nearly parallel. All are f32."""
    base = catalog.build(ROW, home / "base")
    tiny.edit_weights(base, lambda weights: {name: it.float() for name, it in weights.items()})
    tiny.edit_json(base / "config.json", dtype="float32")
    for tuned in "a", "b":
        (home / tuned).mkdir()
        for file in base.iterdir():
            (home / tuned / file.name).write_bytes(file.read_bytes())
        tiny.edit_weights(
            home / tuned,
            lambda weights, tuned=tuned: {
                name: it + catalog.noise(tuned + name, it.shape) * (0.1 if it.ndim > 1 else 0.005)
                for name, it in weights.items()
            },
        )
    return home


def arguments(method: str, home: Path) -> list:
    weights = ",".join(map(str, CASES[method].values()))
    base = ["--base", home / "base"] if method == "task_arithmetic" else []
    return [
        *(home / name for name in CASES[method]),
        "--method",
        method,
        "--weights",
        weights,
        *base,
    ]


def products(folder: Path) -> dict[str, float]:
    return {
        name: round(float((it.double() * catalog.noise(name, it.shape)).sum()), 6)
        for name, it in sorted(tiny.all_weights(folder).items())
    }


def configuration(method: str, home: Path) -> dict:
    models = [{"model": str(home / name)} for name in CASES[method]]
    if method == "slerp":
        own = {"base_model": str(home / "a"), "parameters": {"t": CASES[method]["b"]}}
    else:
        own = {"base_model": str(home / "base")} if method == "task_arithmetic" else {}
        for model, weight in zip(models, CASES[method].values(), strict=True):
            model["parameters"] = {"weight": weight}
    return {"merge_method": method, "models": models, "dtype": "float32", **own}


def main(mergekit: str) -> None:
    weigh, record = Weigh(required_path("WEIGH")), {}
    with tempfile.TemporaryDirectory() as folder:
        home = build_models(Path(folder))
        for method in CASES:
            (home / "merge.yaml").write_text(json.dumps(configuration(method, home)))
            tiny.run(mergekit, home / "merge.yaml", home / method)
            weigh("merge", *arguments(method, home), "-o", f"{home}/ours-{method}/")
            theirs, ours = (tiny.all_weights(home / it) for it in [method, f"ours-{method}"])
            torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=3e-7)
            worst = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
            print(f"{method}: the largest difference is {worst:.1e}")
            record[method] = products(home / method)
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
