// usage: run_case DIALECT BODY DEFAULTS ROWS_FILE CONTEXT DRAFT_TOKENS REASONING PIECE...
// Runs one body in a batch and on a sampler, and prints a line for each thing that comes out.
// Output token i is drawn from row i of the file, or from its last. The last piece ends a text.

#include "check.h"

enum { MOST_PIECES = 300, MOST_ROWS = 400, MOST_DRAFT = 16 };

static float table[MOST_ROWS * MOST_PIECES], rows[(1 + MOST_DRAFT) * MOST_PIECES];
static size_t width, row_count;

static const float *row_at(size_t position) {
    return table + width * (position < row_count ? position : row_count - 1);
}

static void print_text(const char *name, td_text text) {
    CHECK(text.data[text.length] == '\0');
    printf("%s ", name);
    for (size_t place = 0; place < text.length; place++) {
        printf("%02x", (unsigned char)text.data[place]);
    }
    printf("\n");
}

static void print_output(const td_output *output) {
    for (size_t place = 0; place < output->token_count; place++) {
        printf("tokens %u\n", output->tokens[place]);
        if (output->logprobs) {
            const td_logprobs *report = &output->logprobs[place];
            printf("logprobs %.17g\ntop %u\n", report->logprob, report->top[0].token);
        }
    }
    for (size_t place = 0; place < output->tool_call_count; place++) {
        print_text("name", output->tool_calls[place].name);
        print_text("arguments", output->tool_calls[place].arguments);
    }
    print_text("text", output->text);
    print_text("reasoning", output->reasoning);
    print_text("content", output->content);
    print_text("stop_string", output->stop_string);
    printf("accepted %zu\nfinish_reason %d\n", output->path_length, output->finish_reason);
}

static void run_batch(const td_model *model, const td_request *request, size_t draft_tokens) {
    td_batch *batch;
    uint64_t id;
    OK(td_batch_new(model, &batch, &error));
    OK(td_batch_add(batch, request, 0, &id, &error));
    const td_step_limits limits = {.size = sizeof limits, .max_draft_tokens = draft_tokens};
    const td_step *step;
    OK(td_batch_propose(batch, &limits, &step, &error));
    for (size_t prompt_length = step->entries[0]->feed_length; step->count > 0;) {
        const td_entry *entry = step->entries[0];
        for (size_t row = 0; row < step->rows; row++) {
            const size_t position = entry->keep + entry->feed_length - prompt_length + row;
            memcpy(rows + row * width, row_at(position), width * sizeof(float));
        }
        const td_logits logits = rows_of(rows, step->rows, width);
        const td_outputs *outputs;
        OK(td_batch_verify(batch, &logits, NULL, &outputs, &error));
        CHECK(outputs->count == 1 && outputs->items[0]->id == id && !outputs->items[0]->error);
        print_output(outputs->items[0]);
        OK(td_batch_propose(batch, &limits, &step, &error));
    }
    td_batch_free(batch);
}

static void run_sampler(const td_request *request) {
    td_sampler *sampler;
    if (td_sampler_new(request, 0, &sampler, &error) != TD_OK) {
        print_text("sampler_refusal", text_of(error.key));
        return;
    }
    td_sampler_state state = {.size = sizeof state};
    while (state.finish_reason == TD_FINISH_NONE) {
        const td_logits logits = rows_of(row_at(state.output_length), 1, width);
        uint32_t token;
        OK(td_sampler_sample(sampler, &logits, &token, &error));
        OK(td_sampler_accept(sampler, &token, 1, &error));
        OK(td_sampler_get_state(sampler, &state, &error));
        printf("sampled %u\n", token);
    }
    td_sampler_free(sampler);
}

int main(int count, char **arguments) {
    static td_text pieces[MOST_PIECES];
    for (int place = 8; place < count; place++) {
        pieces[width++] = text_of(arguments[place]);
    }
    FILE *file = fopen(arguments[4], "rb");
    CHECK(file && width > 0);
    row_count = fread(table, width * sizeof(float), MOST_ROWS, file);
    fclose(file);

    const uint32_t end = (uint32_t)width - 1;
    td_model_info info = {.size = sizeof info, .vocab_size = width, .tokens = pieces};
    info.eos_tokens = &end;
    info.eos_token_count = 1;
    info.context_length = strtoul(arguments[5], NULL, 10);
    info.encode = encode_bytes;
    info.user_data = &info;
    td_model *model;
    OK(td_model_new(&info, &model, &error));

    td_body body = {.size = sizeof body, .dialect = arguments[1], .json = text_of(arguments[2])};
    body.defaults = text_of(arguments[3]);
    body.reasoning = arguments[7][0] == '1';
    body.tool_format = "hermes";
    td_request *request = NULL;
    if (td_request_parse(model, &body, &request, &error) == TD_OK) {
        const td_request_info *asked = td_request_get_info(request);
        for (size_t place = 0; place < asked->unread_count; place++) {
            print_text("unread", asked->unread[place]);
        }
        run_batch(model, request, strtoul(arguments[6], NULL, 10));
        run_sampler(request);
    } else {
        CHECK(error.code == TD_BAD_REQUEST);
        print_text("param", text_of(error.key));
    }
    // The request keeps alive what it needs of the model.
    td_model_free(model);
    td_request_free(request);
    return 0;
}
