//! The keys that llama.cpp reads and the names that it knows, as of its commit f5e6915c2
//! (`src/llama-arch.cpp`, `src/llama-vocab.cpp` and `gguf-py/gguf/gguf_writer.py`).

/// The types that llama.cpp accepts, the usual one first, and the keys that have them. A key that
/// starts with a dot follows the architecture's name.
#[rustfmt::skip]
pub(super) const KEYS: &[(&[&str], &str)] = &[
    (&["string"],
     "general.type general.architecture general.sampling.sequence general.name \
      .tensor_data_layout .hidden_activation .rope.section_order .rope.scaling.type \
      .classifier.activation tokenizer.ggml.model tokenizer.ggml.pre tokenizer.chat_template \
      tokenizer.ggml.metaspace.prepend_scheme adapter.type prism.hadamard.transform \
      prism.hadamard.axis prism.hadamard.sign_mode"),
    (&["u32"],
     "general.quantization_version general.alignment general.file_type .vocab_size \
      .vocab_size_unpadded .context_length .embedding_length .embedding_length_out \
      .embedding_length_per_layer_input .features_length .block_count \
      .leading_dense_block_count .attn_res.block_size .expert_shared_feed_forward_length \
      .expert_chunk_feed_forward_length .expert_count .expert_shared_count .expert_group_count \
      .expert_group_used_count .expert_latent_length .expert_gating_func .experts_per_group \
      .moe_every_n_layers .moe_latent_size .nextn_predict_layers .n_deepstack_layers \
      .pooling_type .decoder_start_token_id .decoder_block_count .router_hidden_size \
      .rescale_every_n_layers .time_mix_extra_dim .time_decay_extra_dim .adapters.count \
      .adapters.lora_rank .token_shift_count .interleave_moe_layer_step \
      .full_attention_interval .num_loops .hrm.layers_per_stack .hrm.h_cycles .hrm.l_cycles \
      .loop.start .loop.end .loop.count .loop.gate_rank .metis.pass_count .metis.memory_length \
      .metis.route_length .mudd.feed_forward_length .mudd.tap_count .attention.key_length \
      .attention.value_length .attention.group_norm_groups .attention.q_lora_rank \
      .attention.kv_lora_rank .attention.decay_lora_rank .attention.iclr_lora_rank \
      .attention.value_residual_mix_lora_rank .attention.gate_lora_rank \
      .attention.relative_buckets_count .attention.sliding_window .attention.value_expert_count \
      .attention.value_expert_used_count .attention.temperature_length .realtime_delay_tokens \
      .attention.key_length_mla .attention.value_length_mla .attention.key_length_swa \
      .attention.value_length_swa .attention.key_length_mla_swa .attention.value_length_mla_swa \
      .attention.kv_lora_rank_swa .attention.indexer.head_count .attention.indexer.key_length \
      .attention.indexer.top_k .attention.indexer.block_size .attention.indexer.local_blocks \
      .attention.indexer.kpool .attention.indexer.candidate_top_k_blocks \
      .attention.indexer.candidate_block_size .attention.output_group_count \
      .attention.output_lora_rank .attention.pass_lora_rank .attention.shared_kv_layers \
      .attention.relative_length .attention.relative_extent .attention.log_scale_floor \
      .hyper_connection.count .hyper_connection.sinkhorn_iterations .hyper_connection.low_rank \
      .engram.pad_token_id .ple.ngram_size .ple.heads_per_ngram .ple.conv_kernel \
      .ple.eos_token_id .ple.image_token_id .hash_layer_count .rope.dimension_count \
      .rope.dimension_count_swa .rope.scaling.original_context_length .ssm.conv_kernel \
      .ssm.inner_size .ssm.state_size .ssm.time_step_rank .ssm.group_count .kda.head_dim \
      .wkv.head_size .posnet.embedding_length .posnet.block_count .convnext.embedding_length \
      .convnext.block_count .classifier.pooling_type .decision.block_count \
      .decision.routing_block_count .decision.head_count .target_hidden_size .block_size \
      .conv_kernel_size .conv_group_size .selector_rank .selector_top_k lilicorr.hidden_size \
      lilicorr.candidate_topk lilicorr.num_heads lilicorr.num_layers lilicorr.factor_dim \
      lilicorr.mlp_hidden_size .shortconv.l_cache .dense_2_feat_in .dense_2_feat_out \
      .dense_3_feat_in .dense_3_feat_out tokenizer.ggml.token_type_count \
      tokenizer.ggml.bos_token_id tokenizer.ggml.eos_token_id tokenizer.ggml.eot_token_id \
      tokenizer.ggml.eom_token_id tokenizer.ggml.unknown_token_id \
      tokenizer.ggml.seperator_token_id tokenizer.ggml.padding_token_id \
      tokenizer.ggml.cls_token_id tokenizer.ggml.mask_token_id tokenizer.ggml.fim_pre_token_id \
      tokenizer.ggml.fim_suf_token_id tokenizer.ggml.fim_mid_token_id \
      tokenizer.ggml.fim_pad_token_id tokenizer.ggml.fim_rep_token_id \
      tokenizer.ggml.fim_sep_token_id prism.hadamard.version prism.hadamard.block_size \
      tokenizer.ggml.prefix_token_id tokenizer.ggml.suffix_token_id \
      tokenizer.ggml.middle_token_id general.base_model.count general.dataset.count"),
    (&["i32"],
     "general.sampling.top_k general.sampling.penalty_last_n general.sampling.mirostat \
      .attention.indexer.candidate_source_layer"),
    (&["f32"],
     "general.sampling.top_p general.sampling.min_p general.sampling.xtc_probability \
      general.sampling.xtc_threshold general.sampling.temp general.sampling.penalty_repeat \
      general.sampling.mirostat_tau general.sampling.mirostat_eta .activation.situ_beta \
      .activation.situ_linear_beta .expert_weights_scale .expert_group_scale .post_norm_epsilon \
      .logit_scale .attn_logit_softcapping .router_logit_softcapping .final_logit_softcapping \
      .residual_scale .embedding_scale .adapters.router_gain .metis.continuation_logit_limit \
      .attention.max_alibi_bias .attention.clamp_kqv .attention.layer_norm_epsilon \
      .attention.layer_norm_rms_epsilon .attention.group_norm_epsilon .attention.xsa_epsilon \
      .attention.scale .attention.output_scale .attention.value_scale \
      .attention.temperature_scale .attention.compress_rope_freq_base .attention.qk_clip \
      .attention.relative_clip .attention.log_scale_alpha .hyper_connection.epsilon \
      .hyper_connection.magnitude .rope.freq_base .rope.freq_base_spatial .rope.freq_base_swa \
      .rope.scale_linear .rope.scaling.factor .rope.scaling.alpha .rope.scaling.attn_factor \
      .rope.scaling.yarn_log_multiplier .rope.scaling.yarn_ext_factor \
      .rope.scaling.yarn_attn_factor .rope.scaling.yarn_beta_fast .rope.scaling.yarn_beta_slow \
      .ssm.norm_epsilon .kda.gate_lower_bound lilicorr.vector_eps lilicorr.logit_scale \
      adapter.lora.alpha"),
    (&["[string]"],
     "general.tensor_extra.name .classifier.output_labels .decision.labels \
      tokenizer.ggml.tokens tokenizer.ggml.merges prism.hadamard.weight_names \
      prism.hadamard.inverse_weight_names general.tags general.languages \
      tokenizer.chat_templates"),
    (&["u32", "[i32]", "[u32]", "[bool]"],
     ".feed_forward_length .expert_feed_forward_length .expert_used_count .attention.head_count \
      .attention.head_count_kv .attention.compress_ratios .attention.kv_source_map"),
    (&["f32", "[f32]"],
     ".swiglu_clamp_exp .swiglu_clamp_shexp .swiglu_clamp xielu.alpha_n xielu.alpha_p \
      xielu.beta xielu.eps"),
    (&["bool"],
     ".use_parallel_residual .expert_weights_norm .swin_norm .skip_loop_final_norm \
      .hrm.prefix_lm .loop.varying .attention.causal .classifier_free_guidance \
      .attention.indexer.kpool_select_tail .hyper_connection.single_pass \
      .rope.scaling.finetuned .ssm.dt_b_c_rms .kda.safe_gate .norm_before_residual \
      .norm_before_fc tokenizer.ggml.add_bos_token tokenizer.ggml.add_eos_token \
      tokenizer.ggml.add_sep_token tokenizer.ggml.dna_auto_tags tokenizer.ggml.add_space_prefix \
      tokenizer.ggml.remove_extra_whitespaces tokenizer.ggml.clean_spaces \
      tokenizer.ggml.normalizer.nfc tokenizer.ggml.normalizer.lowercase \
      tokenizer.ggml.normalizer.strip_accents prism.hadamard.tied_output \
      prism.hadamard.gdn_v_grouped"),
    (&["[i32]", "[u32]", "[bool]"],
     ".deepstack_mapping .adapters.token_ids_activate .adapters.token_ids_substitute \
      .mudd.tap_indices .attention.indexer.source_layers .attention.kv_source_layers \
      .engram.token_map .ple.layers .rope.dimension_sections .target_layers \
      prism.hadamard.sign_widths prism.hadamard.sign_values"),
    (&["[f32]"],
     ".final_logit_sigmoid_capping"),
    (&["u32", "[bool]", "[i32]", "[u32]"],
     ".attention.sliding_window_pattern .attention.rope_pattern .attention.indexer.types \
      .attention.recurrent_layers"),
    (&["[u64]"],
     ".ple.layer_multipliers .ple.head_offsets .ple.head_vocab_sizes"),
    (&["[i32]"],
     "tokenizer.ggml.token_type tokenizer.ggml.suppress_tokens"),
    (&["[f32]", "[i32]"],
     "tokenizer.ggml.scores"),
    (&["[u8]", "[i8]"],
     "tokenizer.ggml.precompiled_charsmap"),
    (&["[u32]"],
     "adapter.alora.invocation_tokens"),
];

/// The values of `tokenizer.ggml.pre`.
pub(super) const PRE_TOKENIZERS: &str = "\
    a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe \
    command-r dbrx deepseek-coder deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge \
    domyn-small exaone exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3 flint gemma4 \
    gigachat glm4 glm5 gpt-2 gpt-4o gpt3-finnish granite-docling granite-embed-multi-311m \
    granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de \
    jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm k2-horizon \
    kanana2 kimi-k2 kormo laguna lfm2 llada-moe llama-bpe llama-v3 llama3 llama4 megrez mellum \
    mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 mmbert modern-bert mpt nemotron-3.5-embed \
    olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe sarvam-moe seed-coder \
    smaug-bpe smollm solar-open soprano spark2_5 stablelm2 starcoder superbpe talkie tekken \
    tekken-num3 tiny_aya trillion ufakzeka viking whitespace youtu zonos3";

/// The values of `tokenizer.ggml.model`.
pub(super) const TOKENIZERS: &str =
    "bert gemma4 gpt2 hybriddna llama no_vocab none plamo2 plamo3 rwkv t5 test whitespace";
