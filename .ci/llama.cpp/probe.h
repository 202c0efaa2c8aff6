// What the two probes share. Each writes raw 32-bit values to standard output.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "llama.h"

inline void require(bool holds, const char * what) {
    if (!holds) {
        fprintf(stderr, "probe: %s\n", what);
        exit(1);
    }
}

template <typename T> void emit(const T * values, size_t count) {
    require(values != nullptr || count == 0, "there is no output");
    fwrite(values, sizeof(T), count, stdout);
}

inline llama_model * load(const char * path, bool vocabulary_only = false) {
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.vocab_only = vocabulary_only;
    llama_model * model = llama_model_load_from_file(path, params);
    require(model != nullptr, "the model does not load");
    return model;
}
