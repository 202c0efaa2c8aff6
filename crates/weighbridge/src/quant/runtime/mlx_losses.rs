//! The settings that transformers acts on and mlx-lm 0.32 ignores, so that it would run another
//! model without a word. `tests/reference/test_mlx_settings.py` checks these tables against both.

use serde_json::Value as Json;

use crate::arch::{FULL, SLIDING, yarn_gain};
use crate::families::REGISTRY;
use crate::model::{Losses, Settings};

/// Model types, a field, and the one value that mlx-lm runs them with.
const FIXED: [(&str, &str, &str); 13] = [
    ("gpt2", "scale_attn_weights", "true"),
    ("gpt2", "scale_attn_by_inverse_layer_idx", "false"),
    ("gpt_neox gpt_oss", "attention_bias", "true"),
    ("gpt_oss", "swiglu_alpha", "1.702"),
    ("gemma3_text", "final_logit_softcapping", "null"),
    ("olmoe", "clip_qkv", "null"),
    ("deepseek_v3 kimi_k2 glm4_moe_lite", "rope_interleave", "true"),
    ("qwen2_moe", "norm_topk_prob", "false"),
    ("qwen2_moe", "qkv_bias", "true"),
    ("starcoder2", "use_bias", "true"),
    ("glm", "partial_rotary_factor", "1"),
    ("mamba falcon_mamba mamba2", "layer_norm_epsilon", "1e-5"),
    ("mamba2", "n_groups", "1"),
];

const WITH_GELU: &str = "gemma gemma2 gemma3_text gemma4_text gemma4_unified_text gpt2 gpt_neox \
    phi starcoder2";
const WITHOUT_WINDOW: &str = "gemma2 mixtral phi3 qwen2 qwen2_moe qwen2_vl_text qwen2_5_vl_text \
    qwen3 qwen3_moe starcoder2";
/// Their layers slide only if `layer_types` says so, which transformers does not need.
const WITH_LISTED_WINDOW: &str = "mistral ministral3";
/// Their layers slide by `sliding_window_pattern`, whatever `layer_types` says.
const WITH_PERIODIC_WINDOW: &str = "cohere2 gemma3_text";

/// The model types for which mlx-lm lacks some kinds of RoPE scaling, and the kinds that it has.
const SCALINGS: [(&str, &str); 4] = [
    (
        "cohere cohere2 ernie4_5 gemma gemma2 glm glm4 glm4_moe gpt_neox hunyuan_v1_dense lfm2 \
         lfm2_moe minimax_m2 mixtral phi qwen2_moe qwen3_moe stablelm starcoder2",
        "",
    ),
    ("deepseek_v2", "yarn"),
    ("mellum", "yarn llama3"),
    ("phi3", "linear longrope su"),
];
/// These change nothing for text within the stated context.
const IDLE_SCALINGS: &str = "default dynamic mrope";

/// Their routers follow DeepSeek V3's.
const WITH_GROUPED_ROUTER: &str =
    "deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm_moe_dsa kimi_k2 nemotron_h";

/// `config` has the names that mlx-lm reads.
pub(super) fn of(config: &Settings) -> Losses {
    let text = config.object("text_config").unwrap_or_else(|| config.clone());
    let model_type = text.text("model_type").or(config.text("model_type")).unwrap_or_default();
    let defaults = REGISTRY.defaults(model_type).unwrap_or_default();
    let mut settings = defaults.clone();
    settings.0.extend(text.0.clone());
    let (model, mut losses) = (TextModel { model_type, defaults, settings }, Losses::default());
    model.check_fixed(&mut losses);
    model.check_activations(&mut losses);
    model.check_window(&mut losses);
    model.check_rope(&mut losses);
    model.check_particulars(&mut losses);
    losses
}

struct TextModel<'a> {
    model_type: &'a str,
    /// Those of transformers' config class.
    defaults: Settings,
    /// The config over those defaults.
    settings: Settings,
}

impl TextModel<'_> {
    fn is(&self, model_types: &str) -> bool {
        // A text model that names no type goes by its wrapper's.
        lists(model_types, self.model_type)
            || lists(model_types, &format!("{}_text", self.model_type))
    }

    fn count(&self, name: &str) -> Option<u64> {
        self.settings.get(name)?.as_u64()
    }

    fn check_fixed(&self, losses: &mut Losses) {
        for (_, name, theirs) in FIXED.iter().filter(|row| self.is(row.0)) {
            let theirs: Json = theirs.parse().expect("the table's values are JSON");
            let Some(value) = self.settings.get(name) else { continue };
            // A config that was made from a GGUF has its numbers from `f32`.
            let [own, other] = [value, &theirs].map(|it| it.as_f64().map(|real| real as f32));
            if *value != theirs && (own.is_none() || own != other) {
                let value = value.to_string();
                losses.lose(name, format!("it is {value:.80}, and mlx-lm runs with {theirs}"));
            }
        }
    }

    fn check_activations(&self, losses: &mut Losses) {
        let usual = if self.is(WITH_GELU) { "gelu" } else { "silu" };
        let fields = [
            ("hidden_act", usual),
            ("hidden_activation", usual),
            ("activation_function", usual),
            ("mamba_hidden_act", "silu"),
            ("mlp_hidden_act", "relu2"),
        ];
        for (name, theirs) in fields.into_iter().filter(|it| self.defaults.0.contains_key(it.0)) {
            // GELU's approximations differ by less than any quantization does.
            let is_same =
                |own: &&str| own.starts_with(theirs) || (*own, theirs) == ("swish", "silu");
            if let Some(own) = self.settings.text(name).filter(|own| !is_same(own)) {
                losses.lose(name, format!("it is {own:.80}, and mlx-lm runs with {theirs}"));
            }
        }
    }

    fn check_window(&self, losses: &mut Losses) {
        let listed = self.settings.get("layer_types").and_then(Json::as_array);
        if self.is(WITH_PERIODIC_WINDOW) {
            let period = self.count("sliding_window_pattern").unwrap_or(0);
            let kind = |layer: u64| if layer.is_multiple_of(period) { FULL } else { SLIDING };
            if listed.into_iter().flatten().zip(1..).any(|(own, layer)| own != kind(layer)) {
                let effect = format!("mlx-lm gives one layer in {period} full attention");
                losses.lose("layer_types", effect);
            }
        }
        let has = |name| self.defaults.0.contains_key(name);
        let is_off = has("use_sliding_window") && !self.settings.is_on("use_sliding_window");
        let slides = match listed.filter(|_| has("layer_types")) {
            Some(kinds) => kinds.iter().any(|kind| kind == SLIDING),
            None if has("max_window_layers") => {
                self.count("max_window_layers") < self.count("num_hidden_layers")
            }
            None => true,
        };
        let size = self.count("sliding_window").unwrap_or(0);
        let hides = (1..self.count("max_position_embeddings").unwrap_or(u64::MAX)).contains(&size);
        let is_ignored =
            self.is(WITHOUT_WINDOW) || (self.is(WITH_LISTED_WINDOW) && listed.is_none());
        if is_ignored && slides && hides && !is_off {
            let effect = format!(
                "mlx-lm attends to all tokens, not the last {size}, so only a text of up to that \
                 length gives the same result"
            );
            losses.lose("sliding_window", effect);
        }
    }

    fn check_rope(&self, losses: &mut Losses) {
        let all = self.settings.object("rope_parameters").unwrap_or_default();
        let stated = self.settings.object("rope_scaling").or(all.object(FULL));
        let rope = stated.unwrap_or_else(|| all.clone());
        let kind = rope.text("rope_type").or(rope.text("type")).unwrap_or("default");
        let known = SCALINGS.iter().find(|row| self.is(row.0)).map(|row| row.1);
        if known.is_some_and(|known| !lists(known, kind) && !lists(IDLE_SCALINGS, kind)) {
            let effect = format!("mlx-lm has no {kind:.80} scaling for this architecture");
            losses.lose("rope_scaling", effect);
        } else if kind == "yarn" {
            self.check_yarn(&rope, losses);
        }
        let base = |kind| all.object(kind)?.get("rope_theta")?.as_f64();
        if self.is("olmo3") && base(SLIDING) != base(FULL) {
            losses.lose("rope_theta", "mlx-lm gives the sliding layers the other layers' base");
        }
    }

    fn check_yarn(&self, rope: &Settings, losses: &mut Losses) {
        let real = |name| rope.get(name).and_then(Json::as_f64);
        let factor = real("factor").unwrap_or(1.0);
        let gain = |weight| yarn_gain(factor, weight);
        let (own_weight, all_weight) = (real("mscale"), real("mscale_all_dim"));
        let theirs = gain(own_weight.unwrap_or(1.0)) / gain(all_weight.unwrap_or(0.0));
        let has_both = [own_weight, all_weight].iter().all(|it| it.is_some_and(|it| it != 0.0));
        let wanted = real("attention_factor").unwrap_or(if has_both { theirs } else { gain(1.0) });
        if (wanted - theirs).abs() > 1e-4 {
            let effect = format!("YaRN's factor is {wanted:.4}, and mlx-lm runs with {theirs:.4}");
            losses.lose("attention_factor", effect);
        }
        // gpt-oss is published so, and is accepted with the rounding, as it is for llama.cpp.
        if factor > 1.0 && rope.flag("truncate") == Some(false) && !self.is("gpt_oss") {
            losses.lose("truncate", "mlx-lm rounds the ends of YaRN's ramp to whole dimensions");
        }
    }

    fn check_particulars(&self, losses: &mut Losses) {
        let real = |name| self.settings.get(name).and_then(Json::as_f64);
        let both_ways = self.settings.get("use_bidirectional_attention");
        if both_ways.is_some_and(|it| it == true || it == "all") {
            losses.lose("use_bidirectional_attention", "mlx-lm attends only to earlier tokens");
        }
        if self.is(WITH_GROUPED_ROUTER)
            && self.count("num_experts_per_tok") == Some(1)
            && self.settings.is_on("norm_topk_prob")
        {
            losses.lose("norm_topk_prob", "mlx-lm does not normalize a lone expert's weight");
        }
        // transformers gives MLA's norms 1e-6, which the published 1e-5 hardly differs from.
        if self.is("glm4_moe_lite") && real("rms_norm_eps").is_some_and(|it| it as f32 > 1e-5) {
            losses.lose("rms_norm_eps", "mlx-lm uses it in MLA's inner norms too");
        }
        let rotated = real("partial_rotary_factor").zip(real("head_dim")).map(|it| it.0 * it.1);
        if let Some((own, theirs)) = rotated.zip(real("rotary_dim")).filter(|it| it.0 != it.1)
            && self.is("minimax_m2")
        {
            let effect =
                format!("it rotates {own} dimensions, and mlx-lm's rotary_dim is {theirs}");
            losses.lose("partial_rotary_factor", effect);
        }
    }
}

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|own| own == word)
}
