// usage: llama_batch MODEL.gguf BODY...
// Completes the prompts of some llama-server bodies together, with libllama for the forward passes
// and a td_batch for all the rest. It prints a line for each. To build it:
//
//     cc llama_batch.c $(pkg-config --cflags --libs tokendraw llama) -o llama_batch

#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tokendraw.h>

enum { MOST_REQUESTS = 8, CONTEXT = 512, MOST_PIECE = 256, MOST_DRAFT = 8 };
enum { MOST_TOKENS = MOST_REQUESTS * CONTEXT + MOST_DRAFT };

static td_error error;

static void require(bool condition, const char *otherwise) {
    if (!condition) {
        fprintf(stderr, "error: %s\n", otherwise);
        exit(1);
    }
}

static void check(td_status status) { require(status == TD_OK, error.message); }

// For a tokenizer that puts no space before a text. SentencePiece's does.
static int64_t encode(void *vocab, const char *text, size_t length, td_encoding encoding,
                      uint32_t *tokens, size_t capacity) {
    return labs(llama_tokenize(vocab, text, (int32_t)length, (llama_token *)tokens,
                               (int32_t)capacity, encoding == TD_ENCODE_PROMPT,
                               encoding != TD_ENCODE_PLAIN));
}

static td_model *describe(const struct llama_vocab *vocab) {
    const size_t size = llama_vocab_n_tokens(vocab);
    char *bytes = calloc(size, MOST_PIECE);
    td_text *pieces = calloc(size, sizeof *pieces);
    uint32_t *specials = calloc(size, sizeof *specials), *ends = calloc(size, sizeof *ends);
    require(bytes && pieces && specials && ends, "out of memory");
    td_model_info info = {.size = sizeof info, .vocab_size = size, .context_length = CONTEXT};
    for (llama_token token = 0; token < (llama_token)size; token++) {
        char *piece = bytes + (size_t)token * MOST_PIECE;
        const int32_t length = llama_token_to_piece(vocab, token, piece, MOST_PIECE, 0, true);
        require(length >= 0, "a token is too long");
        pieces[token] = (td_text){piece, length};
        if (llama_vocab_is_control(vocab, token)) {
            specials[info.special_token_count++] = token;
        }
        if (llama_vocab_is_eog(vocab, token)) {
            ends[info.eos_token_count++] = token;
        }
    }
    info.tokens = pieces;
    info.special_tokens = specials;
    info.eos_tokens = ends;
    info.encode = encode;
    info.user_data = (void *)vocab;
    td_model *model;
    check(td_model_new(&info, &model, &error));
    free(bytes), free(pieces), free(specials), free(ends);
    return model;
}

// A request's sequence in the KV cache is its place among the ids.
static llama_seq_id sequence_of(const uint64_t *ids, uint64_t id) {
    llama_seq_id sequence = 0;
    while (ids[sequence] != id) {
        sequence++;
    }
    return sequence;
}

static void run_pass(struct llama_context *context, const td_step *step, const uint64_t *ids) {
    struct llama_batch_ext *pass = llama_batch_ext_init(context);
    for (size_t place = 0; place < step->count; place++) {
        const td_entry *entry = step->entries[place];
        const llama_seq_id sequence = sequence_of(ids, entry->id);
        // The accepted tokens of a chain come first, so this also drops those that were rejected.
        llama_memory_seq_rm(llama_get_memory(context), sequence, (llama_pos)entry->keep, -1);
        for (size_t i = 0; i < entry->feed_length + entry->draft_length; i++) {
            const bool is_fed = i < entry->feed_length;
            const uint32_t token = is_fed ? entry->feed[i] : entry->draft[i - entry->feed_length];
            const llama_pos position = (llama_pos)(entry->keep + i);
            const int32_t index = llama_batch_ext_add_token(pass, sequence, (llama_token)token);
            require(index >= 0, "the pass is full");
            llama_batch_ext_set_pos(pass, index, &position);
            llama_batch_ext_set_output_logits(pass, index, i + 1 >= entry->feed_length);
        }
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, pass) == 0, "the pass failed");
    llama_batch_ext_free(pass);
}

// Some models list tokens that they must never write.
static void suppress(const struct llama_vocab *vocab, float *logits, size_t rows) {
    int32_t count = 0;
    const llama_token *tokens = llama_vocab_get_suppress_tokens(vocab, &count);
    for (size_t row = 0; row < rows; row++) {
        for (int32_t i = 0; i < count; i++) {
            logits[row * llama_vocab_n_tokens(vocab) + tokens[i]] = -INFINITY;
        }
    }
}

int main(int count, char **arguments) {
    const int requests = count - 2;
    require(requests > 0 && requests <= MOST_REQUESTS, "give a GGUF file and 1 to 8 bodies");
    llama_backend_init();
    struct llama_model *llama =
        llama_model_load_from_file(arguments[1], llama_model_default_params());
    require(llama, "the model cannot be loaded");
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = MOST_REQUESTS * CONTEXT;
    options.n_batch = MOST_TOKENS;
    options.n_seq_max = MOST_REQUESTS;
    options.n_threads = options.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(llama, options);
    require(context, "there is no room for the KV cache");
    const struct llama_vocab *vocab = llama_model_get_vocab(llama);

    td_model *model = describe(vocab);
    td_batch *batch;
    check(td_batch_new(model, &batch, &error));
    uint64_t ids[MOST_REQUESTS] = {0};
    static char texts[MOST_REQUESTS][CONTEXT * MOST_PIECE];
    size_t lengths[MOST_REQUESTS] = {0};
    for (int place = 0; place < requests; place++) {
        const char *json = arguments[2 + place];
        td_body body = {.size = sizeof body, .json = {json, strlen(json)}, .dialect = "llamacpp"};
        td_request *request;
        check(td_request_parse(model, &body, &request, &error));
        const td_request_info *asked = td_request_get_info(request);
        require(asked->choices == 1 && asked->unread_count == 0, "a body asks for too much");
        check(td_batch_add(batch, request, 0, &ids[place], &error));
        td_request_free(request);
    }

    const td_step_limits limits = {.size = sizeof limits, .max_draft_tokens = MOST_DRAFT};
    const td_step *step;
    for (check(td_batch_propose(batch, &limits, &step, &error)); step->count > 0;
         check(td_batch_propose(batch, &limits, &step, &error))) {
        run_pass(context, step, ids);
        td_logits logits = {.size = sizeof logits, .data = llama_get_logits(context)};
        logits.rows = step->rows;
        logits.width = llama_vocab_n_tokens(vocab);
        suppress(vocab, llama_get_logits(context), step->rows);
        const td_outputs *outputs;
        check(td_batch_verify(batch, &logits, NULL, &outputs, &error));
        for (size_t place = 0; place < outputs->count; place++) {
            const td_output *output = outputs->items[place];
            const llama_seq_id own = sequence_of(ids, output->id);
            require(!output->error, output->error ? output->error->message : "");
            require(lengths[own] + output->text.length < sizeof texts[own], "a text is too long");
            memcpy(texts[own] + lengths[own], output->text.data, output->text.length);
            lengths[own] += output->text.length;
        }
    }
    for (int place = 0; place < requests; place++) {
        printf("%s\n", texts[place]);
    }
    td_batch_free(batch);
    td_model_free(model);
    llama_free(context);
    llama_model_free(llama);
    return 0;
}
