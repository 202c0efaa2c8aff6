//! Apertus, whose activation, xIELU, has trained parameters.

use super::shared::*;
use crate::decode::Values;

/// In the order of the sources of [`ACTIVATION`]. They stand outside the architecture's name.
const XIELU_KEYS: [&str; 4] = ["xielu.alpha_n", "xielu.alpha_p", "xielu.beta", "xielu.eps"];

const ACTIVATION: Rule = many(
    &[
        ("#.mlp.act_fn.alpha_n", &[ONE]),
        ("#.mlp.act_fn.alpha_p", &[ONE]),
        ("#.mlp.act_fn.beta", &[]),
        ("#.mlp.act_fn.eps", &[]),
    ],
    &[code(&[], append_to_keys)],
    &[],
)
.whole();

/// Each key lists one parameter for every layer. The layers come here in order.
fn append_to_keys(parameters: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let metadata = &mut *context.keys.metadata;
    for (key, parameter) in XIELU_KEYS.into_iter().zip(parameters) {
        let earlier = metadata.get(key).and_then(Value::as_array).into_iter();
        let earlier = earlier.flat_map(|list| list.iter()).filter_map(|value| value.as_f64());
        let values = earlier.map(|value| value as f32).chain(Values::of(&parameter)?.to_vec()?);
        let list = Array::from_iter(values);
        metadata.set(key, list);
    }
    Ok(Vec::new())
}

pub(super) const APERTUS: Family = Family {
    name: "apertus",
    classes: &["ApertusForCausalLM"],
    components: &[Component {
        model_type: "apertus",
        rules: &[
            &[
                ATTENTION_NORM.named("#.attention_layernorm"),
                FFN_NORM.named("#.feedforward_layernorm"),
                Q.bias_if("attention_bias"),
                K.bias_if("attention_bias"),
                V.bias_if("attention_bias"),
                O.bias_if("attention_bias"),
            ],
            &[EMBEDDINGS, FINAL_NORM, Q_NORM, K_NORM, UP, DOWN, ACTIVATION],
        ],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[VOCABULARY_SIZE, Derived("rope.dimension_count", HeadSize)],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[Fixed("hidden_act", r#"["xielu"]"#)]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Divisors],
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};
