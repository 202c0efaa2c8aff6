//! How a checkpoint says that it is quantized: in its config, in files beside it, in its header,
//! or in ComfyUI's marker for each layer.
//!
//! Every setting is classified here. One that is unknown might change the values, so it is refused.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::bitsandbytes::STATE;
use super::{is_ggml, is_narrow};
use crate::error::{Error, Result};
use crate::model::{Model, SideFile, Tensor};

const CONFIG: &str = "config.json";
const SECTIONS: [&str; 2] = ["quantization_config", "compression_config"];
const MLX_SECTION: &str = "quantization";
/// Files from before the config had a section, and the method that each implies.
const FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];
/// ComfyUI describes its layers in this key of the header, or each in a tensor of JSON text.
const COMFY_KEY: &str = "_quantization_metadata";
const COMFY_MARKER: &str = "comfy_quant";
const LONGEST_MARKER: u64 = 64 << 10;

/// Methods under which a checkpoint may hold weights that are decoded.
const METHODS: &str = "fp8 fbgemm_fp8 mxfp8 compressed-tensors modelopt mxfp4 gptq awq bitnet comfy \
                       inkling2 bitsandbytes mlx auto-round";

/// Methods whose settings stay in the config when a trainer or a merge saves plain weights. They
/// never store a weight as plain floats, as BitNet and rotating methods do.
const LEFT_BEHIND: &str = "bitsandbytes bitsandbytes_4bit bitsandbytes_8bit gptq awq auto-round \
                           fp8 fbgemm_fp8 mxfp4 hqq eetq quanto torchao mlx";

/// Settings that are objects of further settings.
const NESTED: &str = "quantization quantization_config sparsity_config weights params model mtp";
/// Settings that hold such an object for each group of layers.
const GROUPS: &str = "config_groups dynamic quantized_layers layers extra_config";

/// Settings that change the stored form, with the values that are decoded.
#[rustfmt::skip]
const RESTRICTED: [(&str, &str); 13] = [
    ("format checkpoint_format version fmt store_dtype",
     "gptq gptq_v2 gemm dense float-quantized naive-quantized mxfp8-quantized mixed-precision \
      int-quantized pack-quantized nvfp4-pack-quantized mxfp4-pack-quantized \
      fp8 mxfp8 e4m3 e5m2 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"),
    ("quant_algo quant_type",
     "fp8 fp8_fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 mixed_precision nvfp4 w4a16_nvfp4"),
    ("weight_transform", "cast mxfp8_nearest nvfp4_nearest"),
    ("weight_scale_format", "amax_denominator"),
    ("is_marlin_format use_rms_norm has_zero_point pre_quant_scale convrot", "false"),
    ("pack_dtype", "int32"),
    // AutoRound gives a float type for the layers that it leaves alone.
    ("data_type", "int float fp"),
    ("packing_format", "auto_round auto_round:auto_gptq auto_round:gptqmodel auto_round:auto_awq"),
    ("scale_fmt", "float ue8m0"),
    ("weight_scale_semantics", "inverse"),
    ("weight_scale_method", "tensor row block"),
    ("linear_class", "bitlinear autobitlinear"),
    ("quantization_mode", "offline online"),
];

/// Settings that may have any value.
#[rustfmt::skip]
const FREE: [&str; 5] = [
    // Those that the schemes read.
    "quant_method method group_size q_group_size desc_act weight_block_size block_structure meta",
    // What the tensors' names, types and shapes tell.
    "bits w_bit wbits num_bits type strategy sym symmetric zero_point actorder scale_dtype zp_dtype \
     expert_dtype orig_dtype weight_per_tensor lm_head targets ignore ignored_layers exclude_modules \
     modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize \
     to_quant_block_names quant_block_list quantization_status is_checkpoint_fp8_serialized \
     sparsity_structure global_sparsity global_compression_ratio tensors output_dtype \
     weight_block_shape load_in_4bit _load_in_4bit load_in_8bit _load_in_8bit bnb_4bit_quant_type \
     bnb_4bit_use_double_quant bnb_4bit_quant_storage llm_int8_skip_modules \
     llm_int8_has_fp16_weight",
    // Activations and the key-value cache.
    "activation_scheme activation_scale_ub act_per_tensor input_activations output_activations \
     kv_cache_scheme kv_cache_quant_algo dynamic rms_norm_eps compute_dtype \
     required_activation_quantization bnb_4bit_compute_dtype llm_int8_threshold \
     kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported \
     act_bits act_data_type act_dynamic act_sym act_group_size",
    // How the weights were calibrated, and by what.
    "damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse dataset \
     tokenizer batch_size pad_token_id model_seqlen module_name_preceding_first_block observer \
     observer_kwargs cache_block_outputs model_name_or_path model_file_base_name producer provider \
     format_version autoround_version iters lr minmax_lr nsamples seqlen train_bs amp \
     gradient_accumulate_steps enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning \
     low_gpu_mem_usage",
    // Which kernels run them.
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse \
     fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference \
     full_precision_matrix_mult registry_requires_subclass llm_int8_enable_fp32_cpu_offload",
];

/// Empty where the checkpoint says nothing.
#[derive(Default)]
pub(super) struct Settings {
    pub(super) method: Option<String>,
    /// The config's `model_type`.
    pub(super) model_type: Option<String>,
    /// MLX's section, which has an entry for each module that differs from the rest.
    pub(super) mlx: Value,
    /// From every place and level of nesting, without those that are null or empty.
    fields: Vec<(String, Value)>,
}

impl Settings {
    pub(super) fn of(model: &Model) -> Result<Self> {
        // A named file of plain floats may lie beside the checkpoint that it was made from.
        let is_sign = |name: &str| name.ends_with("weight_scale") || name.contains(STATE);
        let has_codes =
            !is_ggml(model) && model.tensors().iter().any(|t| is_narrow(t) || is_sign(&t.name));
        let neighbours = model.provenance.neighbours.iter().filter(|_| has_codes);
        let files = model.side_files.iter().chain(neighbours);
        let file = |name: &str| files.clone().find(|file| file.name == name);

        let config: Value = file(CONFIG).map_or(Ok(Value::Null), SideFile::json)?;
        let model_type = config["model_type"].as_str().map(str::to_owned);
        let mut settings = Self { model_type, ..Self::default() };
        if config[MLX_SECTION].get("bits").is_some() {
            settings.method = Some("MLX".to_owned());
            // mlx-lm reads no other section then, and they may be left from its source.
            if model.tensors().iter().any(|tensor| super::mlx::is_weight(model, tensor)) {
                return Ok(Self { mlx: config[MLX_SECTION].clone(), ..settings });
            }
        }
        let children = config.as_object().into_iter().flat_map(Map::values);
        for level in [&config].into_iter().chain(children) {
            SECTIONS.iter().for_each(|key| settings.add(&level[key], "unnamed quantized"));
        }
        for (name, method) in FILES {
            settings.add(&file(name).map_or(Ok(Value::Null), SideFile::json)?, method);
        }
        for marker in model.tensors().iter().filter(|tensor| is_marker(tensor)) {
            settings.add(&read_json(marker).map_err(|e| e.in_tensor(&marker.name))?, "comfy");
        }
        for (key, value) in model.metadata.iter().filter(|(key, _)| has_codes && is_setting(key)) {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            match key {
                COMFY_KEY => settings.add(&parse(&text).map_err(|e| e.at_key(key))?, "comfy"),
                "quantization_config" => {
                    settings.add(&parse(&text).map_err(|e| e.at_key(key))?, "unnamed quantized");
                }
                _ => settings.fields.push((key.to_owned(), text.into())),
            }
        }
        // With settings for each layer, every weight would otherwise search them all.
        let mut seen = HashSet::new();
        settings
            .fields
            .retain(|(key, value)| key != "targets" && seen.insert(format!("{key}={value}")));
        Ok(settings)
    }

    fn add(&mut self, section: &Value, implied_method: &str) {
        let Some(fields) = section.as_object().filter(|fields| !fields.is_empty()) else { return };
        let method = match section["quant_method"].as_str().or(section["method"].as_str()) {
            Some(method) => method,
            None if fields.contains_key("load_in_8bit") => "bitsandbytes",
            None => implied_method,
        };
        self.method.get_or_insert_with(|| method.to_owned());
        self.flatten(fields);
    }

    fn flatten(&mut self, fields: &Map<String, Value>) {
        for (key, value) in fields {
            match value {
                Value::Null => {}
                Value::Array(items) if items.is_empty() => {}
                Value::Array(groups) if key == "parameter_groups" => {
                    groups.iter().filter_map(Value::as_object).for_each(|it| self.flatten(it));
                }
                Value::Object(inner) if inner.is_empty() || lists(NESTED, key) => {
                    self.flatten(inner)
                }
                Value::Object(groups) if lists(GROUPS, key) => {
                    for group in groups.values() {
                        match group {
                            Value::Object(inner) => self.flatten(inner),
                            Value::String(_) => self.fields.push(("format".into(), group.clone())),
                            // The layers that a preset of compressed-tensors applies to.
                            _ => {}
                        }
                    }
                }
                _ => self.fields.push((key.clone(), value.clone())),
            }
        }
    }

    /// The method, if the config of a model of plain floats still names one.
    pub(super) fn stale_method(&self, model: &Model) -> Option<&str> {
        let method = self.method.as_deref().filter(|method| lists(LEFT_BEHIND, method))?;
        let is_plain = |tensor: &Tensor| {
            let is_wide = tensor.dtype.is_float() && tensor.dtype.bits() >= Some(16);
            is_wide && !tensor.name.contains("weight_scale") && !tensor.name.ends_with(".scales")
        };
        let rotates = self.fields.iter().any(|(key, _)| key.contains("rotat"));
        (self.model_type.is_some() && !rotates && model.tensors().iter().all(is_plain))
            .then_some(method)
    }

    pub(super) fn check_method(&self) -> Result<()> {
        let stated = self.all("quant_method").filter_map(Value::as_str);
        let mut methods = self.method.as_deref().into_iter().chain(stated);
        let unknown = methods.find(|method| !lists(METHODS, method));
        unknown.map_or(Ok(()), |method| Err(super::foreign::refusal(method)))
    }

    /// Refuses a setting, or a value of one, that is not known to be decoded.
    pub(super) fn check_fields(&self) -> Result<()> {
        let is_known = |key: &str, text: &str| {
            match RESTRICTED.iter().find(|(keys, _)| lists(keys, key)) {
                // AWQ's `version` is a layout. Elsewhere it is the quantizer's own.
                _ if key == "version" && text.starts_with(|c: char| c.is_ascii_digit()) => true,
                Some((_, values)) => lists(values, text),
                None => FREE.iter().any(|keys| lists(keys, key)) && text != "llm-awq",
            }
        };
        let method = self.method.as_deref().unwrap_or("quantized");
        for (key, value) in &self.fields {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            if !is_known(key, &text) {
                return Err(super::foreign::refusal_of_setting(key, &text, method));
            }
        }
        super::mlx::check_settings(&self.mlx)
    }

    pub(super) fn is(&self, method: &str) -> bool {
        self.method.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(method))
    }

    /// Every value that one of the space-separated `keys` has, anywhere.
    pub(super) fn all(&self, keys: &'static str) -> impl Iterator<Item = &Value> {
        self.fields.iter().filter(move |(key, _)| lists(keys, key)).map(|(_, value)| value)
    }

    pub(super) fn says(&self, keys: &'static str, text: &str) -> bool {
        self.all(keys).filter_map(Value::as_str).any(|value| value.eq_ignore_ascii_case(text))
    }
}

fn lists(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

/// Whether a key of the header describes the stored form. Some only name who made it.
fn is_setting(key: &str) -> bool {
    key.trim_start_matches('_').starts_with("quant")
        && !key.starts_with("quantize.")
        && !key.ends_with("_by")
}

pub(super) fn is_marker(tensor: &Tensor) -> bool {
    tensor.name.rsplit('.').next() == Some(COMFY_MARKER)
}

/// The settings in a tensor of JSON text.
pub(super) fn read_json(marker: &Tensor) -> Result<Value> {
    if marker.byte_len() > LONGEST_MARKER {
        let message = format!("a tensor of settings may have at most {LONGEST_MARKER} bytes");
        return Err(Error::over_limit("decoded.settings", message));
    }
    parse(String::from_utf8_lossy(&marker.data()?.to_vec()?).trim_end_matches('\0'))
}

fn parse(text: &str) -> Result<Value> {
    serde_json::from_str(text).map(Value::Object).map_err(|error| {
        Error::malformed("decoded.settings", format!("these settings are no JSON object: {error}"))
    })
}

/// Takes the settings out of the header and the side files, so that a loader expects plain weights.
pub(super) fn remove(model: &mut Model) -> Result<()> {
    model.metadata.retain(|key, _| !is_setting(key));
    for files in [&mut model.side_files, &mut model.provenance.neighbours] {
        files.retain(|file| FILES.iter().all(|(name, _)| file.name != *name));
        let Some(file) = files.iter_mut().find(|file| file.name == CONFIG) else { continue };
        let stored: Value = file.json()?;
        let mut config = stored.clone();
        remove_from(&mut config);
        if config != stored {
            *file = SideFile::of_json(CONFIG, &config);
        }
    }
    Ok(())
}

/// Takes them out of a config.
pub(crate) fn remove_from(config: &mut Value) {
    let strip = |fields: &mut Map<String, Value>| {
        fields.retain(|key, value| {
            !SECTIONS.contains(&&**key) && (key != MLX_SECTION || value.get("bits").is_none())
        })
    };
    if let Value::Object(fields) = config {
        strip(fields);
        fields.values_mut().filter_map(Value::as_object_mut).for_each(strip);
    }
}
