import tiny_models as tiny

from catalog import Row, noise, text
from catalog.qwen import SHARED_EXPERT
from catalog.qwen_retrieval import change_weights

SETTINGS = text(**tiny.LINEAR, **SHARED_EXPERT) | {"rope_parameters": None, "rope_theta": 1e3}
MTP_NORMS = {"pre_fc_norm_embedding": (64,), "pre_fc_norm_hidden": (64,)}


def add_mtp_layer(shapes):
    """A `prepare` that adds modules of these shapes, and a layer like the last."""

    def extend(weights):
        layer = {
            n.partition("layers.3.")[2]: w.shape for n, w in weights.items() if "layers.3." in n
        }
        added = {f"mtp.layers.0.{name}": shape for name, shape in layer.items()}
        added |= {f"mtp.{name}.weight": shape for name, shape in shapes.items()}
        return weights | {name: noise(name, shape).bfloat16() for name, shape in added.items()}

    return lambda folder: change_weights(folder, extend)


ROWS = {
    "qwen3_next": Row(
        "Qwen3NextForCausalLM",
        SETTINGS,
        "qwen2",
        prepare=add_mtp_layer(MTP_NORMS | {"fc": (64, 128), "norm": (64,)}),
    ),
}
