import tiny_models as tiny

from catalog import Row, add_tokens, text
from catalog.deepseek import PLAIN_ROPE, ROUTED, add_mtp_layer

SOLAR = ROUTED | {"first_k_dense_replace": 0, "head_dim": 32, "partial_rotary_factor": 1.0}

ROWS = {
    "glm4.5": Row("Glm4MoeForCausalLM", text(**tiny.FAMILIES["glm4moe"][2]), "glm4", add_mtp_layer),
    "glm4.7-flash": Row(
        "Glm4MoeLiteForCausalLM", text(**tiny.LATENT | ROUTED | PLAIN_ROPE), "glm4", add_mtp_layer
    ),
    "solar-open": Row(
        "SolarOpenForCausalLM",
        text(**SOLAR, rope_parameters=tiny.YARN),
        prepare=add_tokens("<unk>", "<|startoftext|>"),
    ),
}
