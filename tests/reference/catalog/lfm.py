from safetensors.torch import save_file

from catalog import Row, noise, text

LFM2 = text(layer_types=["conv", "full_attention"], block_multiple_of=32, intermediate_size=130)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = ["conv", "sliding_attention", "full_attention"]
LFM3 = text(num_hidden_layers=3, layer_types=KINDS, head_dim=32, sliding_window=8)
MATRIX = noise("dense", [32, 64]).bfloat16().float() / 8
COLBERT = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Dense", "type": "pylate.models.Dense.Dense"},
    ],
    "1_Dense/config.json": {
        "in_features": 64,
        "out_features": 32,
        "activation_function": "torch.nn.modules.linear.Identity",
    },
}


def add_matrix(folder):
    save_file({"linear.weight": MATRIX.bfloat16()}, folder / "1_Dense/model.safetensors")


ROWS = {
    "lfm2": Row("Lfm2ForCausalLM", LFM2),
    "body": Row(
        "Lfm2Model", LFM2, output="embeddings", expected=lambda model, ids: model.base_model(ids)[0]
    ),
    "colbert": Row(
        "Lfm2Model",
        LFM2,
        files=COLBERT,
        prepare=add_matrix,
        output="embeddings",
        expected=lambda model, ids: model(ids)[0] @ MATRIX.T,
        back=False,
    ),
    "moe": Row(
        "Lfm2MoeForCausalLM", text(layer_types=LFM2["layer_types"], num_dense_layers=1) | EXPERTS
    ),
    "lfm3": Row("Lfm3ForCausalLM", LFM3),
}
