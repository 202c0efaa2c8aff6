from catalog import Row, text

LFM2 = text(layer_types=["conv", "full_attention"], block_multiple_of=32, intermediate_size=130)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = ["conv", "sliding_attention", "full_attention"]
LFM3 = text(num_hidden_layers=3, layer_types=KINDS, head_dim=32, sliding_window=8)

ROWS = {
    "lfm2": Row("Lfm2ForCausalLM", LFM2),
    "body": Row(
        "Lfm2Model", LFM2, output="embeddings", expected=lambda model, ids: model.base_model(ids)[0]
    ),
    "moe": Row(
        "Lfm2MoeForCausalLM", text(layer_types=LFM2["layer_types"], num_dense_layers=1) | EXPERTS
    ),
    "lfm3": Row("Lfm3ForCausalLM", LFM3),
}
