// Runs a projector in the current llama.cpp, and writes the embeddings that it gives the text model.
//
//   mtmd-probe MODEL PROJECTOR image SIDE < RGB      a square picture, three bytes a pixel
//   mtmd-probe MODEL PROJECTOR audio < SAMPLES       32-bit floats
//   mtmd-probe MODEL PROJECTOR stream < SAMPLES      likewise, for a model that transcribes live
//
// The variable IMAGE_TOKENS may bound the number of tokens of a picture.

#include <iostream>
#include <iterator>
#include <string>

#include "mtmd.h"
#include "probe.h"

int main(int count, char ** arguments) {
    require(count >= 4, "too few arguments");
    llama_model * model = load(arguments[1]);
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = params.warmup = false;
    params.n_threads = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (const char * most = getenv("IMAGE_TOKENS")) {
        params.image_min_tokens = 1;
        params.image_max_tokens = atoi(most);
    }
    mtmd_context * context = mtmd_init_from_file(arguments[2], model, params);
    require(context != nullptr, "the projector does not load");

    const std::string input(std::istreambuf_iterator<char>(std::cin), {});
    if (std::string(arguments[3]) == "stream") {
        mtmd_audio_stream * stream =
            mtmd_audio_stream_init(context, mtmd_audio_stream_params_default());
        require(stream != nullptr, "the stream does not open");
        mtmd_audio_stream_push(stream, (const float *) input.data(), input.size() / 4);
        mtmd_audio_stream_flush(stream, true);
        // Each row also holds the embedding of the token before it, here always the first.
        for (int rows; (rows = mtmd_audio_stream_step(stream, 0)) > 0;) {
            emit(mtmd_audio_stream_get_output_embd(stream), rows * llama_model_n_embd_inp(model));
        }
        return 0;
    }
    const int side = count > 4 ? atoi(arguments[4]) : 0;
    const mtmd_bitmap * bitmap =
        side ? mtmd_bitmap_init(side, side, (const unsigned char *) input.data())
             : mtmd_bitmap_init_from_audio(input.size() / 4, (const float *) input.data());
    const std::string marker = mtmd_default_marker();
    const mtmd_input_text text = {marker.data(), marker.size(), false, true};
    mtmd_input_chunks * chunks = mtmd_input_chunks_init();
    require(mtmd_tokenize(context, chunks, &text, &bitmap, 1) == 0, "preprocessing failed");

    for (size_t at = 0; at < mtmd_input_chunks_size(chunks); at++) {
        const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks, at);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_TEXT) {
            require(mtmd_encode_chunk(context, chunk) == 0, "encoding failed");
            const size_t tokens = mtmd_input_chunk_get_n_tokens(chunk);
            emit(mtmd_get_output_embd(context), tokens * llama_model_n_embd_inp(model));
        }
    }
}
