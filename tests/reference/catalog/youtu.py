import tiny_models as tiny

from catalog import Row, text

LATENT = {name: value for name, value in tiny.LATENT.items() if name not in tiny.ROUTED}

ROWS = {"youtu": Row("YoutuForCausalLM", text(**LATENT))}
