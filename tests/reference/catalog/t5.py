import tiny_models as tiny
import torch

from catalog import Row

SIZES = {"vocab_size": 640, "d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 3, "num_heads": 4}
WHOLE = SIZES | {"num_decoder_layers": 2, "decoder_start_token_id": 0}
GATED = {"feed_forward_proj": "gated-gelu"}
SCALED = {"dec.output_norm.weight": "the reference leaves out the scale of the decoder's output"}


def decoded(model, ids):
    shifted = torch.cat([torch.zeros_like(ids[:, :1]), ids[:, :-1]], 1)
    output = model(input_ids=ids, decoder_input_ids=shifted)[0]
    return output if hasattr(model, "lm_head") else output @ model.shared.weight.T


def soften(model):
    """T5 does not scale its attention, and these queries would make it pick one token."""
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight"):
            parameter /= 4


def untie(folder):
    """As Flan-T5: an output matrix of its own, and the embeddings under all their names."""

    def change(weights):
        shared = weights["shared.weight"]
        copies = {f"{side}.embed_tokens.weight": shared.clone() for side in ("encoder", "decoder")}
        return weights | copies | {"lm_head.weight": shared.flip(0)}

    tiny.edit_weights(folder, change)
    tiny.edit_json(folder / "config.json", ["scale_decoder_outputs"], tie_word_embeddings=False)


def whole(model_class, settings, **more):
    return Row(model_class, settings, "t5", adjust=soften, expected=decoded, **more)


ROWS = {
    "t5": whole("T5ForConditionalGeneration", WHOLE, differs=SCALED),
    "flan": whole("T5ForConditionalGeneration", WHOLE | GATED, prepare=untie),
    "mt5": whole("MT5ForConditionalGeneration", WHOLE),
    "umt5": whole("UMT5ForConditionalGeneration", WHOLE, prepare=untie),
    "umt5-body": whole("UMT5Model", WHOLE | {"tie_word_embeddings": False}),
    "encoder": Row("T5EncoderModel", SIZES | GATED, "t5", adjust=soften, output="embeddings"),
}
