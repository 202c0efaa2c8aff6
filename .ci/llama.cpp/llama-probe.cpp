// Runs a GGUF in the current llama.cpp, whose own tools take long to build.
//
//   llama-probe MODEL tokens < TEXT       the ids of the text
//   llama-probe MODEL logits ID...        logits at each position
//   llama-probe MODEL embeddings ID...    the embedding of each position
//   llama-probe MODEL pooled ID...        one embedding, or a reranker's scores
//
// The variable LORA may name an adapter. An encoder-decoder encodes the ids, and then decodes them
// shifted by its start token.

#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "probe.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static llama_batch batch_of(const std::vector<llama_token> & ids) {
    llama_batch batch = llama_batch_init(ids.size(), 0, 1);
    for (llama_token id : ids) {
        const int at = batch.n_tokens++;
        batch.token[at] = id;
        batch.pos[at] = at;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = 0;
        batch.logits[at] = true;
    }
    return batch;
}

static void tokenize(const char * path) {
    const llama_vocab * vocabulary = llama_model_get_vocab(load(path, true));
    const std::string text(std::istreambuf_iterator<char>(std::cin), {});
    std::vector<llama_token> ids(4 * text.size() + 8);
    const int count =
        llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(), true, true);
    require(count >= 0, "there are too many tokens");
    emit(ids.data(), count);
}

int main(int count, char ** arguments) {
    require(count >= 3, "too few arguments");
    const std::string mode = arguments[2];
    if (mode == "tokens") {
        tokenize(arguments[1]);
        return 0;
    }
    std::vector<llama_token> ids;
    for (int at = 3; at < count; at++) {
        ids.push_back(atoi(arguments[at]));
    }
    llama_model * model = load(arguments[1]);
    llama_context_params params = llama_context_default_params();
    params.n_batch = params.n_ubatch = 256;
    params.n_ctx = std::min(256, llama_model_n_ctx_train(model));
    params.n_threads = params.n_threads_batch = 1;
    // Otherwise attention rounds to f16.
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.embeddings = mode != "logits";
    if (mode != "pooled") {
        params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    }
    llama_context * context = llama_init_from_model(model, params);
    require(context != nullptr, "there is no context");
    if (const char * path = getenv("LORA")) {
        llama_adapter_lora * adapter = llama_adapter_lora_init(model, path);
        require(adapter != nullptr, "the adapter does not load");
        float scale = 1;
        llama_set_adapters_lora(context, &adapter, 1, &scale);
    }

    if (llama_model_has_encoder(model)) {
        require(llama_encode(context, batch_of(ids)) == 0, "encoding failed");
        ids.insert(ids.begin(), llama_model_decoder_start_token(model));
        ids.pop_back();
    }
    if (llama_model_has_decoder(model)) {
        require(llama_decode(context, batch_of(ids)) == 0, "decoding failed");
    }
    const int width = llama_model_n_embd_out(model);
    if (mode == "pooled") {
        const bool ranks = llama_pooling_type(context) == LLAMA_POOLING_TYPE_RANK;
        emit(llama_get_embeddings_seq(context, 0), ranks ? llama_model_n_cls_out(model) : width);
        return 0;
    }
    for (size_t at = 0; at < ids.size(); at++) {
        if (params.embeddings) {
            emit(llama_get_embeddings_ith(context, at), width);
        } else {
            const int tokens = llama_vocab_n_tokens(llama_model_get_vocab(model));
            emit(llama_get_logits_ith(context, at), tokens);
        }
    }
}
