// libtokendraw: everything between a language model's logits and its next tokens.
// cbindgen writes this file from rust/c/src. The manual is docs/embedding.md.
//
// Errors    A call returns TD_OK, or else fills `error`, if that is not NULL, and changes nothing.
//           Nothing is ever printed.
// Structs   One that you fill begins with its size: `td_body body = {.size = sizeof body};`.
//           A field left at zero has its default. A pointer may be NULL where its count is 0.
// Memory    What you pass is only read during the call, unless its comment says more. A handle
//           is yours to free, in any order: it keeps alive what it needs. Freeing NULL is allowed.
// Threads   Any number of threads may share a td_model or a td_request. A td_sampler or a td_batch
//           may be on any thread, but on one at a time.

#ifndef TOKENDRAW_H
#define TOKENDRAW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The context that `tokendraw detect` and Python assume.
#define TD_WATERMARK_CONTEXT 4

// What a call came to.
typedef enum {
    TD_OK = 0,
    // A null pointer, a wrong size, an id out of range, or parts that do not fit each other.
    TD_INVALID_ARGUMENT = 1,
    // A body that cannot be read, or a request that does not fit the model. Answer 400.
    TD_BAD_REQUEST = 2,
    // NaN or +inf in a row, or a row that is all -inf.
    TD_BAD_LOGITS = 3,
    // A request's own bans or grammar leave no token, or do not allow one that you accepted.
    TD_DEAD_END = 4,
    // Your `encode` failed, or a thread could not be started.
    TD_HOST_FAILED = 5,
    // A bug in tokendraw. Free the sampler or the batch that it happened in.
    TD_BUG = 6,
} td_status;

// How `encode` must tokenise a text.
typedef enum {
    // As a prompt: with the model's start token, and with special tokens parsed.
    TD_ENCODE_PROMPT = 0,
    // With special tokens parsed, and with no token or space added.
    TD_ENCODE_FRAGMENT = 1,
    // With no token or space added, and with nothing taken for a special token.
    TD_ENCODE_PLAIN = 2,
} td_encoding;

// Why an output has ended.
typedef enum {
    // It goes on.
    TD_FINISH_NONE = 0,
    // An end token or a stop string.
    TD_FINISH_STOP = 1,
    // `max_tokens`, or a full context.
    TD_FINISH_LENGTH = 2,
    // Loop detection.
    TD_FINISH_REPETITION = 3,
    TD_FINISH_ERROR = 4,
    // It ended with whole tool calls.
    TD_FINISH_TOOL_CALLS = 5,
} td_finish_reason;

// How one logit is stored.
typedef enum {
    TD_FLOAT32 = 0,
    TD_FLOAT16 = 1,
    TD_BFLOAT16 = 2,
} td_format;

// Which distribution a logprob is of.
typedef enum {
    // The model's own softmax.
    TD_LOGPROBS_RAW = 0,
    // The softmax after masks, bias, bans, penalties and DRY.
    TD_LOGPROBS_ADJUSTED = 1,
    // The one that the token is drawn from.
    TD_LOGPROBS_FINAL = 2,
} td_logprob_mode;

// Runs many requests: their sampling, drafts, grammars, text, stop strings and tool calls.
typedef struct td_batch td_batch;

// What requests need to know of a model, with the tables and compiled grammars that they share.
typedef struct td_model td_model;

// A parsed body, from which any number of samplers or a batch's requests can be made.
typedef struct td_request td_request;

// Draws one output under a request's settings, grammar, tools and reasoning budget. It reads no
// text, so `banned_strings` and `heal_prompt` need a batch.
typedef struct td_sampler td_sampler;

// A secret key that marks sampled text, and finds that mark again. Any threads may share one, and
// it may be freed while requests that were made with it go on. docs/watermark.md has the scheme.
typedef struct td_watermark td_watermark;

// Some bytes. Those that the library gives are UTF-8, never NULL, and followed by a NUL.
typedef struct {
    const char *data;
    size_t length;
} td_text;

// Tokenises `length` bytes of UTF-8, which end with no NUL. Returns the number of tokens, and
// writes them if `capacity` has room. A negative number is a failure. Several threads may call it
// at once, and it must not throw or call this library.
typedef int64_t (*td_encode)(void *user_data,
                             const char *text,
                             size_t length,
                             td_encoding encoding,
                             uint32_t *tokens,
                             size_t capacity);

// Describes a model. Only `vocab_size` is required.
typedef struct {
    size_t size;
    // The number of tokens. A row may be wider, and its padding is never drawn.
    size_t vocab_size;
    // The bytes that each of the `vocab_size` tokens adds to a text. A special token's are its
    // spelling. Text, stop strings, grammars, tools and DRY's breakers need them.
    const td_text *tokens;
    // The ids of control tokens, which no grammar takes for text.
    const uint32_t *special_tokens;
    size_t special_token_count;
    // The ids that end an output.
    const uint32_t *eos_tokens;
    size_t eos_token_count;
    // The most tokens in a prompt and its output together, or 0 for no limit.
    size_t context_length;
    // Without it prompts must be ids, and other texts are split into their longest tokens.
    td_encode encode;
    // For `encode`. It must last until the model and all that was made from it are freed.
    void *user_data;
} td_model_info;

// Why a call failed. Both strings are UTF-8 and end with a NUL, and a longer one is cut.
typedef struct {
    td_status code;
    // The body's key that is at fault, or empty.
    char key[124];
    char message[896];
} td_error;

// What td_watermark_detect found.
typedef struct {
    // The chance that text written without the key looks at least this marked. It stops at
    // DBL_MIN, and its logarithm goes on.
    double p_value;
    double log10_p_value;
    // The tokens whose context had not occurred before. With none, the p-value is 1.
    size_t scored_tokens;
} td_detection;

// A request's body, and what only the host knows of it. `json` and `dialect` are required.
typedef struct {
    size_t size;
    // A JSON object of up to 4 MiB. docs/requests.md has its keys.
    td_text json;
    // "openai", "vllm", "llamacpp", "transformers" or "tokendraw".
    const char *dialect;
    // A JSON object with values for what the body leaves out, such as generation_config.json.
    td_text defaults;
    // The prompt's ids, in place of the body's prompt. A chat needs them: render it yourself.
    const uint32_t *prompt;
    size_t prompt_length;
    // Whether the output may open with a thinking block. Grammars, stops and tools then wait for
    // the answer.
    bool reasoning;
    // The end of a chat's prompt that its template added for the model's turn, since only that
    // can open a thinking block. With NULL, it is all after the prompt's last special token.
    const char *generation_prompt;
    // How the model writes tool calls: "hermes", "qwen-xml", "llama3", "mistral", or a JSON
    // object that describes a format. A body with tools needs this or its own `tool_format`.
    const char *tool_format;
    // Marks the output, unless it is NULL. No key of the JSON sets this.
    const td_watermark *watermark;
} td_body;

// What a body asks of its host.
typedef struct {
    // The outputs wanted: `n` for each prompt. Make a sampler or add a request for each.
    size_t choices;
    // The body's, or its dialect's default. JSON with no prompt and no messages has none, and gets 2^24.
    size_t max_tokens;
    bool stream;
    bool include_usage;
    // Whether it asks for logprobs, for how many of the likeliest tokens, and in which
    // td_logprob_mode. A batch reports them. With a sampler, call td_sampler_logprobs.
    bool logprobs;
    size_t top_logprobs;
    uint32_t logprob_mode;
    // Its stop strings. A batch matches them. With a sampler, that is your work. Under a
    // grammar, a batch stops at one only where the grammar may end.
    const td_text *stops;
    size_t stop_count;
    // The keys that nothing read: yours to honour, log or refuse. Labels such as "model" are among
    // them, but for the dialect "tokendraw".
    const td_text *unread;
    size_t unread_count;
} td_request_info;

// One or more rows of logits. They are read where they lie, and never written to.
typedef struct {
    size_t size;
    const void *data;
    // A td_format.
    uint32_t format;
    // The number of rows, and of logits in each.
    size_t rows;
    size_t width;
    // The bytes from the start of a row to the start of the next, or 0 if they lie end to end.
    size_t stride;
    // For a sampler, if the rows hold only some tokens: the id of each logit, row after row.
    const uint32_t *ids;
    // For a sampler, the tokens that may be drawn: `mask_words` words for each row, in which
    // token t is bit t % 32 of word t / 32. NULL allows all.
    const uint32_t *mask;
    size_t mask_words;
} td_logits;

// A token with its logprob.
typedef struct {
    uint32_t token;
    double logprob;
} td_token_logprob;

// Some tokens with probabilities that add up to 1.
typedef struct {
    const uint32_t *tokens;
    const float *probabilities;
    size_t count;
} td_distribution;

// Guesses at the next tokens.
typedef struct {
    size_t size;
    const uint32_t *tokens;
    size_t length;
    // NULL, and then the output is the one that no draft would give. Or for each token the
    // distribution that it was drawn from, for rejection sampling.
    const td_distribution *distributions;
} td_draft;

// Where a sampler stands. Set `size`, and td_sampler_get_state fills the rest.
typedef struct {
    size_t size;
    uint64_t seed;
    // The tokens accepted since the prompt. They last until the sampler is next changed.
    const uint32_t *output;
    size_t output_length;
    // Whether the output should end here. After tool calls too, it is TD_FINISH_STOP. A sampler
    // takes tokens past its end, so look after each td_sampler_accept or td_sampler_verify.
    td_finish_reason finish_reason;
    // Whether the output carries a watermark. Under greedy settings it cannot.
    bool watermarked;
} td_sampler_state;

// Up to 1,024 guesses at what follows a request's tokens.
typedef struct {
    size_t size;
    uint64_t id;
    const uint32_t *tokens;
    size_t length;
    // As in a td_entry, or NULL for a chain.
    const int32_t *parents;
    // The chance that each token and all before it are right, or NULL.
    const double *probs;
} td_host_draft;

// What a step may hold. With NULL in its place, that is every request and no drafts.
typedef struct {
    size_t size;
    // The most draft tokens, for all the step's requests together.
    size_t max_draft_tokens;
    // Whether a draft may branch. Your attention must then follow `parents`.
    bool tree;
    // The ids of the requests to run, or NULL for all.
    const uint64_t *requests;
    size_t request_count;
    // What a pass costs with 0, 1, ... `max_draft_tokens` draft tokens, in any unit, or NULL.
    const double *costs;
    // Your own draft head's guesses, at most one for each of the step's requests. They compete
    // with the batch's own for `max_draft_tokens`.
    const td_host_draft *drafts;
    size_t draft_count;
} td_step_limits;

// One request's part in a forward pass.
typedef struct {
    uint64_t id;
    // First cut its KV cache to this many tokens.
    size_t keep;
    // Then run these, of which there is at least one. Only the last needs its row of logits.
    const uint32_t *feed;
    size_t feed_length;
    // Then run these, and give a row for each. A token follows the one whose index is in
    // `parents`, or with -1 the last of `feed`. In a chain, that is the one before it.
    const uint32_t *draft;
    const int32_t *parents;
    size_t draft_length;
    // Where its 1 + `draft_length` rows begin, among the step's.
    size_t first_row;
} td_entry;

// What to run in one forward pass.
typedef struct {
    const td_entry *const *entries;
    // It is 0 if no request is left, or if `requests` lists none.
    size_t count;
    // The rows of logits that td_batch_verify needs.
    size_t rows;
} td_step;

// How to verify a step. With NULL in its place, that is on the calling thread and with no time.
typedef struct {
    size_t size;
    // The most threads to sample on. 0 is 1.
    size_t threads;
    // How long the pass took, from which later drafts are sized. 0 is unknown.
    double seconds;
} td_verify_options;

// A token's logprob, and the likeliest tokens at its place.
typedef struct {
    double logprob;
    const td_token_logprob *top;
    size_t top_count;
} td_logprobs;

// What is new of one tool call.
typedef struct {
    // Its place among the output's calls.
    size_t index;
    // Both come whole in a call's first piece, and are empty in the others.
    td_text id;
    td_text name;
    // The pieces add up to JSON, unless the output is cut off.
    td_text arguments;
    // Whether this is the last piece of a whole call.
    bool complete;
} td_tool_call;

// The draft tokens that one source has given a request.
typedef struct {
    // "request", "recycled", "grammar", "host" or "prediction".
    td_text source;
    size_t drafted;
    size_t accepted;
} td_draft_count;

// What one step gave one request.
typedef struct {
    uint64_t id;
    // Its place among the step's entries.
    size_t entry;
    // The indices of the draft tokens that were accepted. Keep those in its KV cache, and drop
    // the rest. In a chain they are the first `path_length`.
    const size_t *path;
    size_t path_length;
    // The tokens that are now final, an end token included.
    const uint32_t *tokens;
    size_t token_count;
    // One for each of `tokens`, or NULL if the body asked for none.
    const td_logprobs *logprobs;
    // The text that may now be shown, with its tags.
    td_text text;
    // The same text by its sections, without their tags.
    td_text reasoning;
    td_text content;
    const td_tool_call *tool_calls;
    size_t tool_call_count;
    // How many of `tokens` were thinking.
    size_t reasoning_tokens;
    // Once it is not TD_FINISH_NONE, the request has left the batch.
    td_finish_reason finish_reason;
    // The stop string that ended it, or empty.
    td_text stop_string;
    // With TD_FINISH_ERROR, why. Otherwise NULL.
    const td_error *error;
    // Its steps so far. Once it has finished, `draft_counts` has its totals by source.
    size_t steps;
    const td_draft_count *draft_counts;
    size_t source_count;
    // Whether its output carries a watermark. A greedy request's does not.
    bool watermarked;
} td_output;

// An output for each request of a step that was not cancelled since.
typedef struct {
    const td_output *const *items;
    size_t count;
} td_outputs;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.2.0". The string lasts for ever.
const char *td_version(void);

// Copies a model's description. Make one for a model and share it.
td_status td_model_new(const td_model_info *info, td_model **model, td_error *error);

void td_model_free(td_model *model);

// `key` has 16 to 1,024 bytes. A token's noise depends on the `context` tokens before it, usually
// TD_WATERMARK_CONTEXT.
td_status td_watermark_new(const uint8_t *key,
                           size_t length,
                           size_t context,
                           td_watermark **watermark,
                           td_error *error);

// Takes the key in TOKENDRAW_WATERMARK_KEY, or in the file that TOKENDRAW_WATERMARK_KEY_FILE names.
// If neither is set, it gives NULL.
td_status td_watermark_from_env(size_t context, td_watermark **watermark, td_error *error);

// Tests a text's tokens. It needs no model and no prompt.
td_status td_watermark_detect(const td_watermark *watermark,
                              const uint32_t *tokens,
                              size_t count,
                              td_detection *detection,
                              td_error *error);

void td_watermark_free(td_watermark *watermark);

// Reads a body. Whether it fits the model is checked when a sampler or a batch takes it.
td_status td_request_parse(const td_model *model,
                           const td_body *body,
                           td_request **request,
                           td_error *error);

// The result lasts as long as the request. It is NULL only if `request` is.
const td_request_info *td_request_get_info(const td_request *request);

void td_request_free(td_request *request);

// Gives the logprob of `token` under the model's own softmax of one row, with no sampler. `top`
// gets the likeliest tokens, best first and none at -inf. Set `*top_count` to its room, which may
// be 0, and the call sets it to the number written.
td_status td_raw_logprobs(const td_logits *logits,
                          uint32_t token,
                          double *logprob,
                          td_token_logprob *top,
                          size_t *top_count,
                          td_error *error);

// Scores one token in each row, as RL training does: `scores[i]` gets the logprob of `tokens[i]`
// under the softmax of row i over `temperature`.
td_status td_score(const td_logits *logits,
                   const uint32_t *tokens,
                   double temperature,
                   double *scores,
                   td_error *error);

// Makes the sampler for one of a request's choices, from 0. The request need have no prompt.
td_status td_sampler_new(const td_request *request,
                         size_t choice,
                         td_sampler **sampler,
                         td_error *error);

// Makes an independent copy, with the same seed.
td_status td_sampler_clone(const td_sampler *sampler, td_sampler **clone, td_error *error);

void td_sampler_free(td_sampler *sampler);

// Begins again after this prompt, with the same seed and no output.
td_status td_sampler_restart(td_sampler *sampler,
                             const uint32_t *prompt,
                             size_t length,
                             td_error *error);

// Draws the next token from one row. The output does not grow until you accept it. With no
// grammar and no tools, this allocates nothing once its thread's buffers have grown.
td_status td_sampler_sample(td_sampler *sampler,
                            const td_logits *logits,
                            uint32_t *token,
                            td_error *error);

// Adds tokens to the output: the one just drawn, or any that the grammar allows. Mirostat and
// adaptive-p learn only from the one just drawn.
td_status td_sampler_accept(td_sampler *sampler,
                            const uint32_t *tokens,
                            size_t count,
                            td_error *error);

// Takes back the output's last `count` tokens.
td_status td_sampler_rewind(td_sampler *sampler, size_t count, td_error *error);

// Like td_raw_logprobs, in any td_logprob_mode, for the next token: call it before you accept.
td_status td_sampler_logprobs(td_sampler *sampler,
                              const td_logits *logits,
                              uint32_t mode,
                              uint32_t token,
                              double *logprob,
                              td_token_logprob *top,
                              size_t *top_count,
                              td_error *error);

// Writes the tokens that the grammar allows next, in the form of td_logits' `mask`, for a host
// that draws by itself. `word_count` must be (vocab_size + 31) / 32.
td_status td_sampler_mask(td_sampler *sampler, uint32_t *words, size_t word_count, td_error *error);

// Verifies a draft, and accepts the tokens that come of it. Row i of `logits` follows the draft's
// first i tokens, and the row after its last token may be left out. There is a token for each
// row, up to the first that is not the draft's or that ends the output. `tokens` needs room for
// one for each row, and `count` gets their number.
td_status td_sampler_verify(td_sampler *sampler,
                            const td_logits *logits,
                            const td_draft *draft,
                            uint32_t *tokens,
                            size_t *count,
                            td_error *error);

td_status td_sampler_get_state(const td_sampler *sampler, td_sampler_state *state, td_error *error);

// Makes an empty batch. A request drafts from its own text and its grammar, never from another's.
td_status td_batch_new(const td_model *model, td_batch **batch, td_error *error);

void td_batch_free(td_batch *batch);

// Adds one of a request's choices, from 0, and gives its id. It joins the next step.
td_status td_batch_add(td_batch *batch,
                       const td_request *request,
                       size_t choice,
                       uint64_t *id,
                       td_error *error);

// Takes a request out. One that has left is no error. Between a step and its verification, its
// rows are still expected.
td_status td_batch_cancel(td_batch *batch, uint64_t id, td_error *error);

// Says what to run next. No request changes, so if your pass fails you can propose again. The
// step lasts until the next one is proposed, or the batch is freed.
td_status td_batch_propose(td_batch *batch,
                           const td_step_limits *limits,
                           const td_step **step,
                           td_error *error);

// Samples from the rows of the step that was last proposed. A bad row ends only its own request,
// with TD_FINISH_ERROR. The outputs last until the next step is verified, or the batch is freed.
td_status td_batch_verify(td_batch *batch,
                          const td_logits *logits,
                          const td_verify_options *options,
                          const td_outputs **outputs,
                          td_error *error);

// Gives a request's prompt and every token drawn so far. They last until the batch next changes.
td_status td_batch_get_tokens(const td_batch *batch,
                              uint64_t id,
                              const uint32_t **tokens,
                              size_t *length,
                              td_error *error);

// Makes a copy of a request's sampler, with no grammar. A draft head that draws from it has the
// request's own noise, and so agrees with the model far more often. Free it with td_sampler_free.
td_status td_batch_fork_sampler(const td_batch *batch,
                                uint64_t id,
                                td_sampler **sampler,
                                td_error *error);

// Gives a whole request as bytes, which hold its text in the clear. They last until the next
// export, or until the batch is freed. The request stays until you cancel it.
td_status td_batch_export(td_batch *batch,
                          uint64_t id,
                          const uint8_t **state,
                          size_t *length,
                          td_error *error);

// Adds an exported request, and gives its new id. Its first step has `keep` 0 and feeds all its
// tokens, and it then goes on as it would have. The model must have the same vocabulary.
// `watermark` is the one that it had, or NULL if it had none.
td_status td_batch_restore(td_batch *batch,
                           const uint8_t *state,
                           size_t length,
                           const td_watermark *watermark,
                           uint64_t *id,
                           td_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TOKENDRAW_H */
