from catalog import Row, text

ROWS = {
    "glm4": Row("Glm4ForCausalLM", text(head_dim=32), "glm4"),
    "chatglm": Row(
        "GlmForCausalLM",
        text(head_dim=16),
        "glm4",
        differs={
            "chatglm.context_length": "the reference writes the hidden size",
            "chatglm.attention.layer_norm_rms_epsilon": "the reference always writes 1e-5",
            "chatglm.attention.*_length": "the reference leaves the head's size to llama.cpp",
        },
    ),
}
