// Each call of the header, with good arguments and with bad ones. It prints nothing if all is well.

#include "check.h"

#include <math.h>

#define FAILS(call, status, words)                                                                 \
    CHECK((call) == (status) && error.code == (status) && strstr(error.message, words))
#define INVALID(call, words) FAILS(call, TD_INVALID_ARGUMENT, words)

enum { A, B, C, END, WIDTH };

static const td_text pieces[WIDTH] = {{"a", 1}, {"b", 1}, {"c", 1}, {"<end>", 5}};
static const uint32_t end = END;
static td_model_info info = {sizeof info, WIDTH, pieces, &end, 1, &end, 1, 0, encode_bytes, &info};
static const float rising[3 * WIDTH] = {0, 1, 2, -9, 0, 1, 2, -9, 0, 1, 2, -9};
static td_model *model;

static td_body body_of(const char *json) {
    return (td_body){.size = sizeof(td_body), .json = text_of(json), .dialect = "llamacpp"};
}

static td_request *request_of(const char *json) {
    const td_body body = body_of(json);
    td_request *request;
    OK(td_request_parse(model, &body, &request, &error));
    return request;
}

static td_sampler *sampler_of(const char *json) {
    td_request *request = request_of(json);
    td_sampler *sampler;
    OK(td_sampler_new(request, 0, &sampler, &error));
    td_request_free(request);
    return sampler;
}

static uint32_t draw(td_sampler *sampler, td_logits logits) {
    uint32_t token;
    OK(td_sampler_sample(sampler, &logits, &token, &error));
    return token;
}

static size_t output_length(const td_sampler *sampler) {
    td_sampler_state state = {.size = sizeof state};
    OK(td_sampler_get_state(sampler, &state, &error));
    return state.output_length;
}

static void models(void) {
    td_model *made = NULL;
    td_model_info bad = info;
    INVALID(td_model_new(NULL, &made, &error), "info must not be NULL");
    INVALID(td_model_new(&info, NULL, &error), "model must not be NULL");
    CHECK(td_model_new(NULL, NULL, NULL) == TD_INVALID_ARGUMENT);
    // A struct of an older or a newer size is not read past its first field.
    const size_t sizes[] = {0, sizeof info - 8, sizeof info + 8, SIZE_MAX};
    for (size_t place = 0; place < 4; place++) {
        size_t *alone = malloc(sizeof *alone);
        *alone = sizes[place];
        INVALID(td_model_new((td_model_info *)alone, &made, &error), "info.size must be");
        free(alone);
    }
    bad.vocab_size = 0;
    INVALID(td_model_new(&bad, &made, &error), "vocab_size");
    bad.vocab_size = SIZE_MAX;
    INVALID(td_model_new(&bad, &made, &error), "vocab_size");
    bad.vocab_size = END;
    INVALID(td_model_new(&bad, &made, &error), "eos_tokens");
    bad = info, bad.eos_token_count = SIZE_MAX;
    INVALID(td_model_new(&bad, &made, &error), "eos_tokens may have");
    bad = info, bad.special_tokens = NULL;
    INVALID(td_model_new(&bad, &made, &error), "special_tokens must not be NULL");
    bad = info, bad.tokens = NULL;
    INVALID(td_model_new(&bad, &made, &error), "need tokens");
    const td_text holes[WIDTH] = {{NULL, 0}, {NULL, 1}};
    bad.tokens = holes;
    INVALID(td_model_new(&bad, &made, &error), "a token's data must not be NULL");
    CHECK(made == NULL);
    td_model_free(NULL), td_request_free(NULL), td_sampler_free(NULL), td_batch_free(NULL);
    CHECK(strlen(td_version()) >= 5 && td_request_get_info(NULL) == NULL);
}

static void bodies(void) {
    const char *json = "{\"prompt\": [\"a\", \"b\"], \"n\": 2, \"stop\": \"c\", \"n_probs\": 3, "
                       "\"logit_bias\": [[1, false]], \"grammar\": \"root ::= [a-c]+\", \"x\": 1}";
    td_request *request = request_of(json);
    const td_request_info *asked = td_request_get_info(request);
    CHECK(asked->choices == 4 && asked->logprobs && asked->top_logprobs == 3);
    CHECK(!strcmp(asked->stops[0].data, "c") && !strcmp(asked->unread[0].data, "x"));
    td_sampler *sampler = NULL;
    INVALID(td_sampler_new(request, 4, &sampler, &error), "choice must be below");
    td_request_free(request);

    td_body body = body_of(json);
    // Every start of the body, and the body with each byte changed, is an answer or an error.
    for (size_t length = 0; length < strlen(json); length++) {
        char *copy = malloc(strlen(json));
        memcpy(copy, json, strlen(json)); // NOLINT(bugprone-not-null-terminated-result)
        body.json = (td_text){copy, length};
        FAILS(td_request_parse(model, &body, &request, &error), TD_BAD_REQUEST, "JSON");
        body.json.length = strlen(json);
        for (const char *change = "\xff-9[\"("; *change; change++) {
            copy[length] = *change;
            request = NULL, sampler = NULL;
            td_status status = td_request_parse(model, &body, &request, &error);
            status = status ? status : td_sampler_new(request, 0, &sampler, &error);
            CHECK(status == TD_OK || status == TD_BAD_REQUEST || status == TD_HOST_FAILED);
            td_request_free(request), td_sampler_free(sampler);
        }
        free(copy);
    }
    body = body_of("{\"top_k\": \"many\"}");
    FAILS(td_request_parse(model, &body, &request, &error), TD_BAD_REQUEST, "top_k");
    CHECK(!strcmp(error.key, "top_k"));
    INVALID(td_request_parse(NULL, &body, &request, &error), "model must not be NULL");
    INVALID(td_request_parse(model, NULL, &request, &error), "body must not be NULL");
    INVALID(td_request_parse(model, &body, NULL, &error), "request must not be NULL");
    body = body_of("{}"), body.size--;
    INVALID(td_request_parse(model, &body, &request, &error), "body.size");
    body = body_of("{}"), body.dialect = NULL;
    INVALID(td_request_parse(model, &body, &request, &error), "dialect");
    body = body_of("{}"), body.json.data = NULL;
    INVALID(td_request_parse(model, &body, &request, &error), "json must not be NULL");
    body = body_of("{}"), body.json.length = (size_t)1 << 30;
    FAILS(td_request_parse(model, &body, &request, &error), TD_BAD_REQUEST, "bytes");
    body = body_of("{}"), body.defaults = text_of("{");
    INVALID(td_request_parse(model, &body, &request, &error), "defaults");
    body = body_of("{}"), body.tool_format = "\xff";
    INVALID(td_request_parse(model, &body, &request, &error), "tool_format must be UTF-8");
    body = body_of("{}"), body.prompt_length = 1;
    INVALID(td_request_parse(model, &body, &request, &error), "prompt must not be NULL");

    request = request_of("{\"prompt\": \"z\"}");
    FAILS(td_sampler_new(request, 0, &sampler, &error), TD_HOST_FAILED, "encode returned -1");
    td_request_free(request);
}

static void rows(void) {
    td_sampler *sampler = sampler_of("{\"temperature\": 0}");
    const td_logits good = rows_of(rising, 1, WIDTH);
    const uint16_t halves[] = {0, 0x4000, 0x3c00, 0}, brains[] = {0x4000, 0x3f80, 0, 0};
    const uint32_t ids[] = {B, A}, not_c = ~(1U << C);
    td_logits logits = good;
    CHECK(draw(sampler, logits) == C);
    logits.mask = &not_c, logits.mask_words = 1;
    CHECK(draw(sampler, logits) == B);
    logits = good, logits.ids = ids, logits.width = 2;
    CHECK(draw(sampler, logits) == A);
    logits = good, logits.data = halves, logits.format = TD_FLOAT16;
    CHECK(draw(sampler, logits) == B);
    logits.data = brains, logits.format = TD_BFLOAT16;
    CHECK(draw(sampler, logits) == A);

    uint32_t token;
    const float broken[WIDTH] = {0, NAN, 0, 0};
    INVALID(td_sampler_sample(NULL, &good, &token, &error), "sampler must not be NULL");
    INVALID(td_sampler_sample(sampler, NULL, &token, &error), "logits must not be NULL");
    INVALID(td_sampler_sample(sampler, &good, NULL, &error), "token must not be NULL");
#define REFUSED(change, words)                                                                     \
    logits = good, (change);                                                                       \
    INVALID(td_sampler_sample(sampler, &logits, &token, &error), words)
    REFUSED(logits.size = 0, "logits.size");
    REFUSED(logits.data = NULL, "logits.data must not be NULL");
    REFUSED(logits.format = 3, "td_format");
    REFUSED(logits.rows = 0, "one row");
    REFUSED(logits.rows = SIZE_MAX, "rows");
    REFUSED(logits.width = 0, "width");
    REFUSED(logits.width = SIZE_MAX, "width");
    REFUSED(logits.width = WIDTH - 1, "vocab_size");
    REFUSED(logits.stride = 4, "stride");
    REFUSED((logits.rows = 3, logits.stride = SIZE_MAX), "cannot have");
    REFUSED(logits.mask_words = 1, "together");
    logits = rows_of(broken, 1, WIDTH);
    FAILS(td_sampler_sample(sampler, &logits, &token, &error), TD_BAD_LOGITS, "NaN for token 1");
    CHECK(output_length(sampler) == 0);
    td_sampler_free(sampler);
}

static void logprobs(void) {
    td_sampler *sampler = sampler_of("{\"top_k\": 2, \"temperature\": 1}");
    const td_logits logits = rows_of(rising, 1, WIDTH);
    td_token_logprob top[9];
    size_t count = 9;
    double logprob;
    OK(td_raw_logprobs(&logits, A, &logprob, top, &count, &error));
    CHECK(count == WIDTH && top[0].token == C && top[3].token == END);
    CHECK(fabs(logprob + log(1 + exp(1) + exp(2) + exp(-9))) < 1e-6);
    OK(td_sampler_logprobs(sampler, &logits, TD_LOGPROBS_FINAL, A, &logprob, top, &count, &error));
    CHECK(count == 2 && logprob == -INFINITY && fabs(top[1].logprob + log(1 + exp(1))) < 1e-6);
    INVALID(td_sampler_logprobs(sampler, &logits, 3, A, &logprob, top, &count, &error), "mode");
    INVALID(td_sampler_logprobs(sampler, &logits, 0, 4, &logprob, top, &count, &error), "below 4");
    INVALID(td_raw_logprobs(&logits, WIDTH, &logprob, top, &count, &error), "below 4");
    INVALID(td_raw_logprobs(&logits, A, NULL, top, &count, &error), "logprob must not be NULL");
    INVALID(td_raw_logprobs(&logits, A, &logprob, NULL, &count, &error), "top must not be NULL");
    INVALID(td_raw_logprobs(&logits, A, &logprob, top, NULL, &error), "top_count");
    td_sampler_free(sampler);
}

static void grammars_and_drafts(void) {
    td_sampler *sampler = sampler_of("{\"temperature\": 0, \"grammar\": \"root ::= [ab] [c]?\"}");
    const td_logits one = rows_of(rising, 1, WIDTH), three = rows_of(rising, 3, WIDTH);
    const uint32_t good[] = {B, C}, bad[] = {A, A}, beyond = WIDTH;
    uint32_t mask, tokens[3];
    OK(td_sampler_restart(sampler, good, 2, &error));
    OK(td_sampler_mask(sampler, &mask, 1, &error));
    CHECK(mask == (1U << A | 1U << B) && draw(sampler, one) == B);
    FAILS(td_sampler_accept(sampler, bad, 2, &error), TD_DEAD_END, "does not allow token 0");
    INVALID(td_sampler_accept(sampler, &beyond, 1, &error), "below 4");
    INVALID(td_sampler_accept(sampler, NULL, 1, &error), "tokens must not be NULL");
    INVALID(td_sampler_accept(sampler, good, SIZE_MAX, &error), "tokens may have");
    INVALID(td_sampler_rewind(sampler, 1, &error), "cannot rewind");
    INVALID(td_sampler_mask(sampler, &mask, 2, &error), "word_count must be 1");
    INVALID(td_sampler_mask(sampler, NULL, 1, &error), "words must not be NULL");
    FAILS(td_sampler_restart(sampler, &beyond, 1, &error), TD_BAD_REQUEST, "prompt");

    td_sampler *clone;
    td_draft draft = {.size = sizeof draft, .tokens = good, .length = 2};
    size_t count;
    OK(td_sampler_clone(sampler, &clone, &error));
    OK(td_sampler_verify(sampler, &three, &draft, tokens, &count, &error));
    CHECK(count == 3 && tokens[2] == END && output_length(clone) == 0 && draw(clone, one) == B);
    OK(td_sampler_rewind(sampler, 2, &error));
    CHECK(draw(sampler, one) == C);
    INVALID(td_sampler_verify(clone, &one, &draft, tokens, &count, &error), "a row for each");
    INVALID(td_sampler_verify(clone, &three, NULL, tokens, &count, &error), "draft must not be");
    INVALID(td_sampler_verify(clone, &three, &draft, NULL, &count, &error), "tokens must not be");
    const float sure = 1;
    td_distribution from = {bad, &sure, 1};
    draft = (td_draft){sizeof draft, bad, 1, &from};
    OK(td_sampler_verify(clone, &one, &draft, tokens, &count, &error));
    CHECK(count == 1 && tokens[0] == B);
    from.probabilities = NULL;
    INVALID(td_sampler_verify(clone, &one, &draft, tokens, &count, &error), "probabilities");
    td_sampler_state state = {.size = 1};
    INVALID(td_sampler_get_state(clone, &state, &error), "state.size");
    INVALID(td_sampler_clone(NULL, &clone, &error), "sampler must not be NULL");
    td_sampler_free(sampler), td_sampler_free(clone);
}

static void batches(void) {
    td_request *request = request_of("{\"prompt\": \"ab\", \"n\": 3, \"temperature\": 0}");
    td_model *other;
    td_batch *batch, *other_batch;
    uint64_t ids[3];
    OK(td_model_new(&info, &other, &error));
    OK(td_batch_new(other, &other_batch, &error));
    INVALID(td_batch_add(other_batch, request, 0, ids, &error), "another model");
    td_model_free(other), td_batch_free(other_batch);
    INVALID(td_batch_new(NULL, &batch, &error), "model must not be NULL");
    OK(td_batch_new(model, &batch, &error));
    INVALID(td_batch_add(batch, request, 0, NULL, &error), "id must not be NULL");
    INVALID(td_batch_add(batch, NULL, 0, ids, &error), "request must not be NULL");
    for (size_t choice = 0; choice < 3; choice++) {
        OK(td_batch_add(batch, request, choice, &ids[choice], &error));
    }
    td_request_free(request);
    request = request_of("{}");
    CHECK(td_request_get_info(request)->max_tokens == 1 << 24);
    td_request_free(request);
    request = request_of("{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}");
    FAILS(td_batch_add(batch, request, 0, ids, &error), TD_BAD_REQUEST, "chat template");
    td_request_free(request);

    // Rows of four logits that lie five apart. The second has a NaN.
    const float spaced[] = {0, 1, 2, 0, NAN, NAN, 0, 0, 0, NAN, 0, 1, 0, 0};
    td_logits logits = rows_of(spaced, 3, WIDTH);
    logits.stride = 5 * sizeof(float);
    const td_outputs *outputs;
    const td_step *step;
    INVALID(td_batch_verify(batch, &logits, NULL, &outputs, &error), "no step");
    const uint64_t unknown = 99;
    td_step_limits limits = {.size = sizeof limits, .requests = &unknown, .request_count = 1};
    INVALID(td_batch_propose(batch, &limits, &step, &error), "request");
    limits = (td_step_limits){.size = sizeof limits, .max_draft_tokens = SIZE_MAX};
    INVALID(td_batch_propose(batch, &limits, &step, &error), "max_draft_tokens");
    INVALID(td_batch_propose(batch, NULL, NULL, &error), "step must not be NULL");
    OK(td_batch_propose(batch, NULL, &step, &error));
    CHECK(step->count == 3 && step->rows == 3 && step->entries[2]->first_row == 2);
    CHECK(step->entries[0]->feed_length == 2 && step->entries[0]->feed[1] == B);
    OK(td_batch_cancel(batch, ids[0], &error));
    const td_logits one = rows_of(rising, 1, WIDTH);
    td_verify_options options = {.size = sizeof options, .seconds = -1};
    INVALID(td_batch_verify(batch, &one, NULL, &outputs, &error), "rows");
    td_logits narrow = logits;
    narrow.width--;
    INVALID(td_batch_verify(batch, &narrow, NULL, &outputs, &error), "width");
    INVALID(td_batch_verify(batch, &logits, &options, &outputs, &error), "seconds");
    INVALID(td_batch_verify(batch, &logits, NULL, NULL, &error), "outputs must not be NULL");
    options.seconds = 0.1, options.threads = 2;
    OK(td_batch_verify(batch, &logits, &options, &outputs, &error));
    const td_output *failed = outputs->items[0], *going = outputs->items[1];
    CHECK(outputs->count == 2 && failed->id == ids[1] && failed->finish_reason == TD_FINISH_ERROR);
    CHECK(failed->error->code == TD_BAD_LOGITS && !going->error && !strcmp(going->text.data, "b"));
    CHECK(step->entries[going->entry]->id == ids[2]);
    td_batch_free(batch);
}

static void host_drafts_and_moving(void) {
    td_request *request = request_of("{\"prompt\": \"ab\", \"temperature\": 0, \"n_predict\": 4}");
    td_batch *batch, *other;
    uint64_t id;
    OK(td_batch_new(model, &batch, &error));
    OK(td_batch_new(model, &other, &error));
    OK(td_batch_add(batch, request, 0, &id, &error));
    td_request_free(request);

    td_sampler *head;
    INVALID(td_batch_fork_sampler(batch, 99, &head, &error), "request 99");
    OK(td_batch_fork_sampler(batch, id, &head, &error));
    uint32_t guesses[] = {draw(head, rows_of(rising, 1, WIDTH)), WIDTH};
    td_sampler_free(head);
    double probs[] = {0.9, 2};
    td_host_draft draft = {.size = sizeof draft, .id = id, .tokens = guesses, .length = 2};
    const td_step_limits limits = {
        .size = sizeof limits, .max_draft_tokens = 2, .drafts = &draft, .draft_count = 1};
    const td_step *step;
    INVALID(td_batch_propose(batch, &limits, &step, &error), "ids below 4");
    guesses[1] = C, draft.probs = probs;
    INVALID(td_batch_propose(batch, &limits, &step, &error), "probs");
    probs[1] = 0.8;
    OK(td_batch_propose(batch, &limits, &step, &error));
    td_logits logits = rows_of(rising, 3, WIDTH);
    const td_outputs *outputs;
    OK(td_batch_verify(batch, &logits, NULL, &outputs, &error));
    CHECK(!strcmp(outputs->items[0]->text.data, "ccc"));

    const uint8_t *state;
    const uint32_t *tokens;
    size_t length;
    INVALID(td_batch_export(batch, id, NULL, &length, &error), "state must not be NULL");
    OK(td_batch_export(batch, id, &state, &length, &error));
    INVALID(td_batch_restore(other, state, length - 1, NULL, &id, &error), "damaged");
    OK(td_batch_restore(other, state, length, NULL, &id, &error));
    td_batch_free(batch);
    OK(td_batch_get_tokens(other, id, &tokens, &length, &error));
    CHECK(length == 5 && tokens[1] == B && tokens[4] == C);
    OK(td_batch_propose(other, NULL, &step, &error));
    CHECK(step->entries[0]->keep == 0 && step->entries[0]->feed_length == 5);
    logits.rows = 1;
    OK(td_batch_verify(other, &logits, NULL, &outputs, &error));
    const td_output *last = outputs->items[0];
    CHECK(last->finish_reason == TD_FINISH_LENGTH && last->steps == 2 && last->source_count == 1);
    CHECK(!strcmp(last->draft_counts->source.data, "host") && last->draft_counts->accepted == 2);
    td_batch_free(other);

    double score;
    OK(td_score(&logits, guesses, 0.5, &score, &error));
    CHECK(fabs(score - (4 - log(1 + exp(2) + exp(4) + exp(-18)))) < 1e-6);
    INVALID(td_score(&logits, guesses, 0, &score, &error), "temperature");
}

static void watermarks(void) {
    const uint8_t key[] = "sixteen or more bytes";
    td_watermark *mark, *unset = (td_watermark *)key;
    INVALID(td_watermark_new(key, 15, 4, &mark, &error), "from 16 to 1024 bytes");
    INVALID(td_watermark_new(key, 16, 0, &mark, &error), "context");
    OK(td_watermark_from_env(4, &unset, &error));
    CHECK(unset == NULL);
    OK(td_watermark_new(key, sizeof key, 8, &mark, &error));

    td_body body = body_of("{\"prompt\": [0], \"seed\": 1, \"ignore_eos\": true}");
    td_request *request, *greedy;
    body.watermark = mark;
    OK(td_request_parse(model, &body, &request, &error));
    body.json = text_of("{\"prompt\": [0], \"temperature\": 0}");
    OK(td_request_parse(model, &body, &greedy, &error));
    td_sampler *sampler;
    td_sampler_state state = {.size = sizeof state};
    OK(td_sampler_new(greedy, 0, &sampler, &error));
    OK(td_sampler_get_state(sampler, &state, &error));
    CHECK(!state.watermarked);
    td_sampler_free(sampler);

    const float flat[2 * WIDTH] = {0, 0, 0, -99, 0, 0, 0, -99};
    td_logits logits = rows_of(flat, 1, WIDTH);
    OK(td_sampler_new(request, 0, &sampler, &error));
    for (int step = 0; step < 200; step++) {
        const uint32_t token = draw(sampler, logits);
        OK(td_sampler_accept(sampler, &token, 1, &error));
    }
    OK(td_sampler_get_state(sampler, &state, &error));
    td_detection found;
    OK(td_watermark_detect(mark, state.output, state.output_length, &found, &error));
    CHECK(state.watermarked && found.p_value < 1e-9 && found.scored_tokens > 150);
    INVALID(td_watermark_detect(NULL, state.output, 1, &found, &error), "must not be NULL");

    td_batch *batch;
    uint64_t id;
    const td_step *step;
    const td_outputs *outputs;
    const uint8_t *stored;
    size_t length;
    OK(td_batch_new(model, &batch, &error));
    OK(td_batch_add(batch, request, 0, &id, &error));
    for (size_t place = 0; place < 30; place++) {
        const uint64_t old = id;
        OK(td_batch_export(batch, old, &stored, &length, &error));
        CHECK(td_batch_restore(batch, stored, length, NULL, &id, &error) != TD_OK);
        OK(td_batch_restore(batch, stored, length, mark, &id, &error));
        OK(td_batch_cancel(batch, old, &error));
        OK(td_batch_propose(batch, NULL, &step, &error));
        OK(td_batch_verify(batch, &logits, NULL, &outputs, &error));
        CHECK(outputs->items[0]->watermarked &&
              outputs->items[0]->tokens[0] == state.output[place]);
    }
    td_watermark_free(mark);
    td_batch_free(batch);
    td_sampler_free(sampler);
    td_request_free(request);
    td_request_free(greedy);
}

int main(void) {
    OK(td_model_new(&info, &model, &error));
    models();
    bodies();
    rows();
    logprobs();
    grammars_and_drafts();
    batches();
    host_drafts_and_moving();
    watermarks();
    td_model_free(model);
    return 0;
}
