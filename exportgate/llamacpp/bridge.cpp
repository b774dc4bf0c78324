// The calls to llama.cpp that pass structs or may throw, behind plain C functions for ctypes.
//
// Those structs change from release to release. Since this file is compiled against the release's own headers, a
// checkout that does not fit is a compiler's error, and never a wrong answer.

#include <cstdio>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "gguf.h"
#include "llama.h"

namespace {

// What llama.cpp has logged as errors since they were last taken.
std::string errors;
// The output of each layer in the latest batch, by the layer's number.
std::map<int, std::vector<float>> layer_outputs;

void keep_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        errors += text;
    }
    if (level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN) {
        std::fputs(text, stderr);
    }
}

// The engine first asks whether a tensor is wanted, and then shows it once it is computed.
bool keep_layer_output(ggml_tensor *tensor, bool is_asking, void *) {
    int layer = 0;
    int length = 0;
    bool has_the_name = std::sscanf(tensor->name, "l_out-%d%n", &layer, &length) == 1 && !tensor->name[length];
    if (is_asking) {
        return has_the_name && tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
    }
    std::vector<float> &values = layer_outputs[layer];
    size_t start = values.size();
    values.resize(start + ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data() + start, 0, ggml_nbytes(tensor));
    return true;
}

}  // namespace

extern "C" {

void bridge_start() {
    llama_log_set(keep_errors, nullptr);
    llama_backend_init();
}

const char *bridge_take_errors() {
    static std::string taken;
    taken.swap(errors);
    errors.clear();
    return taken.c_str();
}

gguf_context *bridge_read_header(const char *path) {
    gguf_init_params params = {};
    params.no_alloc = true;
    return gguf_init_from_file(path, params);
}

// Returns false for a type that ggml cannot turn into floats.
bool bridge_dequantise(ggml_type type, const void *blocks, float *values, int64_t count) {
    ggml_to_float_t to_float = ggml_get_type_traits(type)->to_float;
    if (to_float) {
        to_float(blocks, values, count);
    }
    return to_float != nullptr;
}

llama_model *bridge_load_model(const char *path, bool only_vocabulary) {
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.vocab_only = only_vocabulary;
    return llama_model_load_from_file(path, params);
}

llama_context *bridge_new_context(
    llama_model *model, int tokens, int sequences, int tokens_at_once, int threads, bool exact, bool embeddings,
    int pooling, bool keeps_layers
) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = tokens;
    params.n_seq_max = sequences;
    params.n_batch = tokens;
    params.n_ubatch = tokens_at_once;
    params.n_threads = params.n_threads_batch = threads;
    params.kv_unified = true;
    params.embeddings = embeddings;
    params.pooling_type = static_cast<enum llama_pooling_type>(pooling);
    if (exact) {
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    if (keeps_layers) {
        params.cb_eval = keep_layer_output;
    }
    return llama_init_from_model(model, params);
}

// Each array has an entry for each token. Returns 0 if the engine took the batch.
int bridge_decode(
    llama_context *context, int count, llama_token *tokens, llama_pos *positions, llama_seq_id *sequences,
    int8_t *wants_output
) {
    std::vector<int32_t> sequence_counts(count, 1);
    std::vector<llama_seq_id *> sequence_lists;
    for (int index = 0; index < count; index++) {
        sequence_lists.push_back(sequences + index);
    }
    llama_batch batch = {};
    batch.n_tokens = count;
    batch.token = tokens;
    batch.pos = positions;
    batch.n_seq_id = sequence_counts.data();
    batch.seq_id = sequence_lists.data();
    batch.logits = wants_output;
    layer_outputs.clear();
    try {
        return llama_decode(context, batch);
    } catch (const std::exception &error) {
        errors += error.what();
        return -1;
    }
}

// Returns how many values the layer's output has, which is 0 if it was not kept.
size_t bridge_layer_output(int layer, const float **values) {
    std::vector<float> &output = layer_outputs[layer];
    *values = output.data();
    return output.size();
}

// These two return how much they wrote. A negative number means that they failed, or that there was too little room.
int bridge_tokenize(const llama_vocab *vocabulary, const char *text, int length, llama_token *tokens, int room) {
    try {
        return llama_tokenize(vocabulary, text, length, tokens, room, /*add_special=*/true, /*parse_special=*/true);
    } catch (const std::exception &error) {
        errors += error.what();
        return -1;
    }
}

int bridge_detokenize(const llama_vocab *vocabulary, const llama_token *tokens, int count, char *text, int room) {
    try {
        return llama_detokenize(
            vocabulary, tokens, count, text, room, /*remove_special=*/true, /*unparse_special=*/false
        );
    } catch (const std::exception &error) {
        errors += error.what();
        return -1;
    }
}

// The three arrays are the importance matrix, with an entry for each tensor. Returns 0 if the file was written.
int bridge_quantise(
    const char *source, const char *output, llama_ftype file_type, int threads, int count, const char **names,
    const float **importances, const size_t *sizes
) {
    std::vector<llama_model_imatrix_data> imatrix;
    for (int index = 0; index < count; index++) {
        imatrix.push_back({names[index], importances[index], sizes[index]});
    }
    imatrix.push_back({});

    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = file_type;
    params.nthread = threads;
    params.allow_requantize = file_type == LLAMA_FTYPE_ALL_F32;
    params.imatrix = count ? imatrix.data() : nullptr;
    return llama_model_quantize(source, output, &params);
}

}  // extern "C"
