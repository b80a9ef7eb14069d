// llama.cpp's common/sampling.h, on libtokendraw.
//
// A request has two of our samplers. The chain has its settings and reads the model's row in place.
// The other has its grammar and only makes masks, since llama.cpp starts a lazy grammar in the
// middle of the output and pauses it while the model thinks. The reasoning budget is llama.cpp's
// own, which costs nothing until it forces a token.
//
// The stock sampler is compiled into this file under another name. A request moves to it, with its
// tokens so far, as soon as ours refuses anything. So every request that stock answers is answered.
// Under a watermark it fails instead, since any client could otherwise have unmarked text.

#include "llama-cpp.h"
#include "reasoning-budget.h"
#include "sampling.h"
#include "server-common.h"

#include <nlohmann/json.hpp>
#include <tokendraw.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <regex>

// With the struct renamed, the stock functions are overloads of ours.
struct stock_sampler;
llama_token_data_array *common_sampler_get_candidates(stock_sampler *gsmpl, bool do_sort);
#define common_sampler stock_sampler
#define common_sampler_init stock_sampler_init
#include "sampling.cpp" // NOLINT(bugprone-suspicious-include)
#undef common_sampler
#undef common_sampler_init

namespace {

using Candidates = std::vector<llama_token_data>;
using Body = nlohmann::json;

// Calls the library, and throws its error.
template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
    td_error error;
    if (function(arguments..., &error) != TD_OK) {
        throw std::runtime_error(error.message);
    }
}

// llama.cpp's ids are signed, and none that we are given is negative.
const uint32_t *ids(const llama_token *tokens) {
    return reinterpret_cast<const uint32_t *>(tokens);
}

int64_t encode(void *vocab, const char *text, size_t length, td_encoding encoding, uint32_t *tokens,
               size_t capacity) {
    try {
        return std::abs(static_cast<int64_t>(llama_tokenize(
            static_cast<const llama_vocab *>(vocab), text, static_cast<int32_t>(length),
            reinterpret_cast<llama_token *>(tokens), static_cast<int32_t>(capacity),
            encoding == TD_ENCODE_PROMPT, encoding != TD_ENCODE_PLAIN)));
    } catch (const std::exception &) {
        return -1;
    }
}

struct Model {
    const llama_vocab *vocab;
    size_t vocab_size;
    std::unique_ptr<td_model, decltype(&td_model_free)> handle{nullptr, td_model_free};
    std::array<llama_token, 256> byte_tokens{};

    explicit Model(const llama_vocab *vocab)
        : vocab(vocab), vocab_size(llama_vocab_n_tokens(vocab)) {
        if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE) {
            throw std::runtime_error("the model has no tokenizer");
        }
        std::vector<std::string> pieces(vocab_size);
        std::vector<td_text> texts;
        std::vector<uint32_t> specials, ends;
        byte_tokens.fill(LLAMA_TOKEN_NULL);
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            const std::string &piece = pieces[token] = common_token_to_piece(vocab, token, true);
            const bool is_end = llama_vocab_is_eog(vocab, token);
            texts.push_back({piece.data(), piece.size()});
            if (is_end) {
                ends.push_back(token);
            }
            if (is_end || llama_vocab_is_control(vocab, token)) {
                specials.push_back(token);
            } else if (piece.size() == 1) {
                byte_tokens.at(static_cast<unsigned char>(piece[0])) = token;
            }
        }
        td_model_info info{};
        info.size = sizeof info;
        info.vocab_size = vocab_size;
        info.tokens = texts.data();
        info.special_tokens = specials.data();
        info.special_token_count = specials.size();
        info.eos_tokens = ends.data();
        info.eos_token_count = ends.size();
        // SentencePiece puts a space before a text, but the tail of a DRY breaker has none.
        const llama_tokens letter = common_tokenize(vocab, "a", false, false);
        if (letter.size() == 1 && pieces[letter[0]] == "a") {
            info.encode = encode;
            info.user_data = const_cast<llama_vocab *>(vocab);
        }
        td_model *made = nullptr;
        call(td_model_new, &info, &made);
        handle.reset(made);
    }

    // llama_model has no place for it. It lives while any sampler does, and llama.cpp keeps one for
    // as long as the model is loaded.
    static std::shared_ptr<const Model> of(const llama_vocab *vocab) {
        static std::mutex mutex;
        static std::map<const llama_vocab *, std::weak_ptr<const Model>> known;
        const std::lock_guard<std::mutex> lock(mutex);
        std::shared_ptr<const Model> model = known[vocab].lock();
        if (!model || model->vocab_size != static_cast<size_t>(llama_vocab_n_tokens(vocab))) {
            known[vocab] = model = std::make_shared<const Model>(vocab);
        }
        return model;
    }
};

td_watermark *read_watermark() noexcept {
    td_watermark *found = nullptr;
    if (td_error error; td_watermark_from_env(TD_WATERMARK_CONTEXT, &found, &error) != TD_OK) {
        static_cast<void>(std::fprintf(stderr, "tokendraw: %s\n", error.message));
        std::_Exit(1);
    }
    if (found != nullptr) {
        static_cast<void>(std::fputs("tokendraw marks sampled text with a watermark\n", stderr));
    }
    return found;
}

// Null if there is none. It is read before `main`, so a bad key stops the server at once.
const td_watermark *const watermark = read_watermark();

// A td_sampler that is copied as a value.
class Sampler {
  public:
    Sampler(const Model &model, const Body &body, const td_watermark *mark = nullptr) {
        const std::string text = body.dump();
        td_body given{};
        given.size = sizeof given;
        given.json = {text.data(), text.size()};
        given.dialect = "llamacpp";
        given.watermark = mark;
        td_request *parsed = nullptr;
        call(td_request_parse, model.handle.get(), &given, &parsed);
        const std::unique_ptr<td_request, decltype(&td_request_free)> request(parsed,
                                                                              td_request_free);
        if (const td_request_info *info = td_request_get_info(parsed); info->unread_count > 0) {
            throw std::runtime_error(std::string(info->unread[0].data) + " was not read");
        }
        call(td_sampler_new, parsed, size_t{0}, &handle);
    }
    Sampler(const Sampler &other) { call(td_sampler_clone, other.handle, &handle); }
    Sampler &operator=(Sampler other) {
        std::swap(handle, other.handle);
        return *this;
    }
    ~Sampler() { td_sampler_free(handle); }

    td_sampler *get() const { return handle; }
    void accept(llama_token token) { call(td_sampler_accept, handle, ids(&token), size_t{1}); }

  private:
    td_sampler *handle = nullptr;
};

// The number that the client wrote: 0.8, and not the float that is nearest to it.
double as_written(float value) {
    std::array<char, 32> text{};
    double written = value;
    const char *end = std::to_chars(text.data(), text.data() + text.size(), value).ptr;
    std::from_chars(text.data(), end, written);
    return written;
}

Body biases(const llama_vocab *vocab, const std::vector<llama_logit_bias> &given) {
    std::map<llama_token, double> sums;
    for (const llama_logit_bias &each : given) {
        sums[each.token] += as_written(each.bias);
    }
    int32_t count = 0;
    const llama_token *suppressed = llama_vocab_get_suppress_tokens(vocab, &count);
    std::for_each_n(suppressed, count, [&](llama_token token) { sums[token] = -HUGE_VAL; });
    Body pairs = Body::array();
    for (const auto &[token, sum] : sums) {
        if (token < llama_vocab_n_tokens(vocab)) {
            pairs.push_back({token, sum == -HUGE_VAL ? Body(false) : Body(sum)});
        }
    }
    return pairs;
}

Body chain_body(const llama_vocab *vocab, const common_params_sampling &params, uint32_t own_seed) {
    // This names every field, and so stops compiling when llama.cpp gains one. Those from `grammar`
    // on are read by Grammar and OurSampler. The server has put ignore_eos and logit_bias_eog into
    // logit_bias, and the budget's message into its forced tokens. The rest change no token.
    const auto &[seed, n_prev, n_probs, min_keep, top_k, top_p, min_p, xtc_probability,
                 xtc_threshold, typ_p, temp, dynatemp_range, dynatemp_exponent, penalty_last_n,
                 penalty_repeat, penalty_freq, penalty_present, dry_multiplier, dry_base,
                 dry_allowed_length, dry_penalty_last_n, adaptive_target, adaptive_decay, mirostat,
                 top_n_sigma, mirostat_tau, mirostat_eta, ignore_eos, no_perf, timing_per_token,
                 user_sampling_config, dry_sequence_breakers, samplers, grammar, grammar_lazy,
                 grammar_triggers, preserved_tokens, logit_bias, logit_bias_eog, generation_prompt,
                 reasoning_budget_tokens, reasoning_budget_start, reasoning_budget_end,
                 reasoning_budget_forced, reasoning_budget_message, reasoning_control,
                 backend_sampling] = params;
    Body stages = Body::array();
    for (const common_sampler_type stage : samplers) {
        stages.push_back(common_sampler_type_to_str(stage));
    }
    Body body{
        {"seed", own_seed},
        {"samplers", stages},
        {"min_keep", std::max(min_keep, 1)},
        {"top_k", std::max(top_k, 0)},
        {"top_p", as_written(top_p)},
        {"min_p", as_written(min_p)},
        {"typical_p", as_written(typ_p)},
        {"top_n_sigma", as_written(top_n_sigma)},
        {"xtc_probability", as_written(xtc_probability)},
        {"xtc_threshold", as_written(xtc_threshold)},
        {"temperature", as_written(temp)},
        {"dynatemp_range", as_written(dynatemp_range)},
        {"dynatemp_exponent", as_written(dynatemp_exponent)},
        {"repeat_last_n", std::max(penalty_last_n, 0)},
        {"repeat_penalty", as_written(penalty_repeat)},
        {"frequency_penalty", as_written(penalty_freq)},
        {"presence_penalty", as_written(penalty_present)},
        {"dry_multiplier", dry_base < 1 ? 0 : as_written(dry_multiplier)},
        {"dry_base", as_written(dry_base)},
        {"dry_allowed_length", dry_allowed_length},
        {"dry_penalty_last_n", std::max(dry_penalty_last_n, 0)},
        {"dry_sequence_breakers", dry_sequence_breakers},
        {"adaptive_target", adaptive_target < 0 ? Body() : Body(as_written(adaptive_target))},
        {"adaptive_decay", as_written(adaptive_decay)},
        {"mirostat", mirostat},
        {"mirostat_tau", as_written(mirostat_tau)},
        {"mirostat_eta", as_written(mirostat_eta)},
        {"logit_bias", biases(vocab, logit_bias)},
    };
    // JSON would have a null, which stands for the default.
    for (const auto &each : body.items()) {
        if (each.value().is_number_float() && !std::isfinite(each.value().get<double>())) {
            throw std::runtime_error(each.key() + " is not finite");
        }
    }
    return body;
}

// What starts a lazy grammar. The patterns are ECMAScript, so std::regex has their meaning.
struct Triggers {
    std::set<llama_token> tokens;
    // A word has no regex. A pattern that is anchored at both ends must match the whole text.
    struct Text {
        std::string word;
        std::optional<std::regex> regex;
        bool is_whole;
    };
    std::vector<Text> texts;

    explicit Triggers(const std::vector<common_grammar_trigger> &given) {
        for (const auto &[type, value, token] : given) {
            const bool is_anchored = !value.empty() && value.front() == '^' && value.back() == '$';
            if (type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) {
                tokens.insert(token);
            } else if (type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
                texts.push_back({value, std::nullopt, false});
            } else {
                const bool is_full = type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL;
                texts.push_back({"", std::regex(value), is_full || is_anchored});
            }
        }
    }

    // Where the grammar begins in `text`, whose first `searched` bytes held no trigger.
    std::optional<size_t> find(const std::string &text, size_t searched) const {
        for (const auto &[word, regex, is_whole] : texts) {
            std::smatch match;
            if (!regex) {
                const size_t place = text.find(word, searched - std::min(searched, word.size()));
                if (place != std::string::npos) {
                    return place;
                }
            } else if (is_whole ? std::regex_match(text, match, *regex)
                                : std::regex_search(text, match, *regex)) {
                const auto group = std::find_if(match.begin() + 1, match.end(),
                                                [](const auto &each) { return each.length() > 0; });
                return (group == match.end() ? match[0] : *group).first - text.begin();
            }
        }
        return std::nullopt;
    }
};

class Grammar {
  public:
    Grammar(const Model &model, const common_params_sampling &params)
        : model(&model), matcher(model, {{"grammar", common_grammar_value(params.grammar)}}),
          awaited(params.grammar_lazy ? std::make_shared<const Triggers>(params.grammar_triggers)
                                      : nullptr) {}

    // Leaves `words` empty if any token may come.
    void mask(std::vector<uint32_t> &words) const {
        words.resize(awaited ? 0 : (model->vocab_size + 31) / 32);
        if (!awaited) {
            call(td_sampler_mask, matcher.get(), words.data(), words.size());
        }
    }

    void accept(llama_token token) {
        if (!awaited || awaited->tokens.count(token) > 0) {
            awaited.reset();
            matcher.accept(token);
            return;
        }
        const size_t searched = text.size();
        text += common_token_to_piece(model->vocab, token, true);
        token_ends.emplace_back(token, text.size());
        if (const std::optional<size_t> start = awaited->find(text, searched)) {
            awaited.reset();
            catch_up(*start);
        }
    }

  private:
    // Shows the grammar the text from `start` on. A token that begins before that goes in as bytes.
    void catch_up(size_t start) {
        size_t begin = 0;
        for (const auto &[token, end] : token_ends) {
            if (begin >= start && end > begin) {
                matcher.accept(token);
            }
            for (size_t place = start; begin < start && place < end; place++) {
                matcher.accept(model->byte_tokens.at(static_cast<unsigned char>(text[place])));
            }
            begin = end;
        }
        text.clear();
        token_ends.clear();
    }

    const Model *model;
    Sampler matcher;
    // Null once the grammar has begun. Until then, the output is kept.
    std::shared_ptr<const Triggers> awaited;
    std::string text;
    std::vector<std::pair<llama_token, size_t>> token_ends;
};

// llama.cpp's reasoning budget, copied as a value. It may be null.
struct Budget {
    llama_sampler_ptr state;

    Budget() = default;
    Budget(const Budget &other) : state(llama_sampler_clone(other.state.get())) {}
    Budget &operator=(Budget other) {
        state = std::move(other.state);
        return *this;
    }
    ~Budget() = default;

    bool is(common_reasoning_budget_state wanted) const {
        return common_reasoning_budget_get_state(state.get()) == wanted;
    }

    // The budget says which token it forces only by banning all others.
    std::optional<llama_token> forced(const llama_tokens &closing) const {
        if (!is(REASONING_BUDGET_FORCING) || closing.empty()) {
            return std::nullopt;
        }
        Candidates candidates;
        for (const llama_token token : closing) {
            candidates.push_back({token, 0, 0});
        }
        llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
        llama_sampler_apply(state.get(), &array);
        const auto by_logit = [](const auto &a, const auto &b) { return a.logit < b.logit; };
        return std::max_element(candidates.begin(), candidates.end(), by_logit)->id;
    }
};

// The tokens that the chat template has already written for the model's turn.
llama_tokens generation_prompt_tokens(const llama_vocab *vocab, const std::string &text) {
    if (text.empty()) {
        return {};
    }
    llama_tokens tokens = common_tokenize(vocab, text, false, true);
    const auto has_space = [](const std::string &each) {
        return std::isspace(static_cast<unsigned char>(each[0])) != 0;
    };
    if (!tokens.empty() && !has_space(text) && has_space(common_token_to_piece(vocab, tokens[0]))) {
        tokens.erase(tokens.begin());
    }
    return tokens;
}

td_logits one_row(const float *data, size_t width) {
    td_logits logits{};
    logits.size = sizeof logits;
    logits.data = data;
    logits.rows = 1;
    logits.width = width;
    return logits;
}

bool is_sampled_on_device(llama_context *context, int index) {
    return llama_get_sampled_token_ith(context, index) != LLAMA_TOKEN_NULL ||
           llama_get_sampled_logits_ith(context, index) != nullptr;
}

llama_token_data candidate(const td_token_logprob &entry, const float *row) {
    const auto token = static_cast<llama_token>(entry.token);
    return {token, row[token], static_cast<float>(std::exp(entry.logprob))};
}

// Only a draft's context does this under a watermark, and a draft needs no mark.
struct SampledOnDevice : std::runtime_error {
    SampledOnDevice() : std::runtime_error("the device has already sampled") {}
};

uint32_t seed_or_random(uint32_t seed) {
    while (seed == LLAMA_DEFAULT_SEED) {
        seed = std::random_device()();
    }
    return seed;
}

class OurSampler {
  public:
    OurSampler(const Model &model, const common_params_sampling &params, uint32_t seed)
        : model(&model), params(&params),
          chain(model, chain_body(model.vocab, params, seed), watermark) {
        if (params.backend_sampling) {
            throw std::runtime_error("backend_sampling runs llama.cpp's chain on the device");
        }
        const llama_tokens written =
            generation_prompt_tokens(model.vocab, params.generation_prompt);
        if (!params.grammar.empty()) {
            for (const auto &[token, bias] : params.logit_bias) {
                if (bias == -INFINITY && llama_vocab_is_eog(model.vocab, token)) {
                    throw std::runtime_error("a grammar could not end");
                }
            }
            grammar.emplace(model, params);
            if (!params.grammar_lazy && common_grammar_needs_prefill(params.grammar)) {
                std::for_each(written.begin(), written.end(),
                              [&](auto id) { grammar->accept(id); });
            }
        }
        const int32_t limit = params.reasoning_budget_tokens;
        const bool has_tags =
            !params.reasoning_budget_start.empty() && !params.reasoning_budget_end.empty();
        if (has_tags && (limit >= 0 || params.grammar_lazy || params.reasoning_control)) {
            budget.state.reset(common_reasoning_budget_init(
                model.vocab, {params.reasoning_budget_start}, params.reasoning_budget_end,
                params.reasoning_budget_forced, limit < 0 ? INT32_MAX : limit));
            for (const llama_token token : written) {
                llama_sampler_accept(budget.state.get(), token);
            }
        }
    }

    // As in stock, the grammar and the budget stay where they are.
    void reset() {
        prompt.emplace();
        last = {};
    }

    bool has_drawn() const { return last.row != nullptr; }

    void reseed(uint32_t seed) {
        chain = Sampler(*model, chain_body(model->vocab, *params, seed), watermark);
    }

    void accept(llama_token token, bool is_generated) {
        if (prompt && !is_generated) {
            prompt->push_back(token);
            return;
        }
        read_prompt();
        chain.accept(token);
        follow(token, is_generated);
    }

    llama_token sample(llama_context *context, int index) {
        const td_logits logits = prepare(context, index);
        if (!last.is_forced) {
            uint32_t token = 0;
            call(td_sampler_sample, chain.get(), &logits, &token);
            last.token = static_cast<llama_token>(token);
        }
        return last.token;
    }

    // One step of rejection sampling. It accepts the token that it returns.
    llama_token verify(llama_context *context, int index, llama_token guess,
                       const Candidates &from) {
        const td_logits logits = prepare(context, index);
        if (last.is_forced) {
            accept(last.token, true);
            return last.token;
        }
        std::vector<uint32_t> tokens;
        std::vector<float> probabilities;
        for (const llama_token_data &each : from) {
            tokens.push_back(each.id);
            probabilities.push_back(each.p);
        }
        const td_distribution distribution{tokens.data(), probabilities.data(), from.size()};
        const td_draft draft{sizeof draft, ids(&guess), 1, &distribution};
        uint32_t token = 0;
        size_t count = 0;
        call(td_sampler_verify, chain.get(), &logits, &draft, &token, &count);
        last.token = static_cast<llama_token>(token);
        follow(last.token, true);
        return last.token;
    }

    bool is_watermarked() const {
        td_sampler_state state{};
        state.size = sizeof state;
        call(td_sampler_get_state, chain.get(), &state);
        return state.watermarked;
    }

    bool end_reasoning() { return common_reasoning_budget_force(budget.state.get()); }

    llama_token last_drawn() const { return last.token; }

    // What the last token was drawn from, best first. Few callers ask, so it is found only now.
    Candidates candidates() const {
        if (last.row == nullptr || last.is_forced) {
            return Candidates(last.is_forced ? 1 : 0, {last.token, 0, 1});
        }
        std::optional<Sampler> earlier;
        if (last.accepted_since > 0) {
            call(td_sampler_rewind, earlier.emplace(chain).get(), last.accepted_since);
        }
        const td_logits logits = last_row();
        std::vector<td_token_logprob> top;
        size_t count = 0;
        // Most chains leave few tokens, so room for the whole vocabulary is the second try.
        for (const size_t room : {size_t{256}, model->vocab_size}) {
            if (count == top.size()) {
                double logprob = 0;
                top.resize(count = room);
                call(td_sampler_logprobs, earlier ? earlier->get() : chain.get(), &logits,
                     TD_LOGPROBS_FINAL, last.token, &logprob, top.data(), &count);
            }
        }
        top.resize(count);
        Candidates found;
        for (const td_token_logprob &entry : top) {
            found.push_back(candidate(entry, last.row));
        }
        return found;
    }

  private:
    void read_prompt() {
        if (prompt) {
            call(td_sampler_restart, chain.get(), ids(prompt->data()), prompt->size());
            prompt.reset();
        }
    }

    bool grammar_applies() const {
        const bool is_answering =
            budget.is(REASONING_BUDGET_IDLE) || budget.is(REASONING_BUDGET_DONE);
        return grammar && (is_answering || !params->grammar_lazy);
    }

    // Moves the budget and the grammar over a token that the chain has taken.
    void follow(llama_token token, bool is_generated) {
        last.accepted_since++;
        if (!is_generated) {
            return;
        }
        const bool applied = grammar_applies();
        if (budget.state) {
            llama_sampler_accept(budget.state.get(), token);
        }
        if (applied) {
            grammar->accept(token);
        } else if (grammar && budget.is(REASONING_BUDGET_DONE)) {
            // The tag that ended the thinking may itself be a trigger.
            if (const llama_tokens *tag =
                    common_reasoning_budget_get_end_match(budget.state.get())) {
                std::for_each(tag->begin(), tag->end(), [&](auto id) { grammar->accept(id); });
            }
        }
    }

    td_logits last_row() const {
        td_logits logits = one_row(last.row, model->vocab_size);
        logits.mask = mask.empty() ? nullptr : mask.data();
        logits.mask_words = mask.size();
        return logits;
    }

    td_logits prepare(llama_context *context, int index) {
        if (is_sampled_on_device(context, index)) {
            throw SampledOnDevice();
        }
        read_prompt();
        const std::optional<llama_token> forced = budget.forced(params->reasoning_budget_forced);
        last = {llama_get_logits_ith(context, index), forced.value_or(0), forced.has_value(), 0};
        if (!forced && grammar_applies()) {
            grammar->mask(mask);
        } else {
            mask.clear();
        }
        return last_row();
    }

    const Model *model;
    const common_params_sampling *params;
    Sampler chain;
    std::optional<Grammar> grammar;
    Budget budget;
    // The prompt comes one token at a time, and the chain reads it whole at the first draw.
    std::optional<llama_tokens> prompt{std::in_place};
    struct {
        const float *row;
        llama_token token;
        bool is_forced;
        size_t accepted_since;
    } last{};
    std::vector<uint32_t> mask;
};

struct StockDeleter {
    void operator()(stock_sampler *sampler) const { common_sampler_free(sampler); }
};

// One of the calls that have changed a sampler.
struct Event {
    enum Kind : uint8_t { prompt_token, generated_token, reset, end_of_reasoning } kind;
    llama_token token;
};

} // namespace

struct common_sampler {
    const llama_model *llama = nullptr;
    std::shared_ptr<const Model> model;
    std::shared_ptr<const common_params_sampling> params;
    uint32_t seed = 0;
    // Exactly one of the two is there.
    std::optional<OurSampler> ours;
    std::unique_ptr<stock_sampler, StockDeleter> stock;
    // All that the stock sampler would need, to take over.
    std::vector<Event> events;
    Candidates candidates;
    llama_token_data_array candidate_array{};

    void copy_from(const common_sampler &other) {
        std::tie(llama, model, params) = std::tie(other.llama, other.model, other.params);
        std::tie(seed, ours, events) = std::tie(other.seed, other.ours, other.events);
        stock.reset(other.stock ? common_sampler_clone(other.stock.get()) : nullptr);
    }

    void move_to_stock() {
        common_params_sampling own = *params;
        decltype(stock) made(stock_sampler_init(llama, own));
        for (const auto &[kind, token] : events) {
            if (kind == Event::reset) {
                common_sampler_reset(made.get());
            } else if (kind == Event::end_of_reasoning) {
                common_sampler_reasoning_budget_force(made.get());
            } else {
                common_sampler_accept(made.get(), token, kind == Event::generated_token);
            }
        }
        stock = std::move(made);
        ours.reset();
        events = {};
    }

    // Returns whether `work` was done on our sampler. If not, the stock one is ready for it.
    template <typename Work> bool attempt(Work work) {
        try {
            if (!stock) {
                work();
            }
        } catch (const std::exception &refusal) {
            if (watermark != nullptr &&
                dynamic_cast<const SampledOnDevice *>(&refusal) == nullptr) {
                throw std::runtime_error(std::string("this cannot be watermarked: ") +
                                         refusal.what());
            }
            move_to_stock();
            LOG_WRN("tokendraw: this request is on the stock sampler: %s\n", refusal.what());
        }
        return !stock;
    }

    void start() {
        seed = seed_or_random(params->seed);
        model = Model::of(llama_model_get_vocab(llama));
        ours.emplace(*model, *params, seed);
        if (watermark != nullptr && !ours->is_watermarked()) {
            LOG_WRN("%s\n", "tokendraw: this request is greedy, so it has no watermark");
        }
    }
};

common_sampler *common_sampler_init(const llama_model *model, common_params_sampling &params) {
    auto sampler = std::make_unique<common_sampler>();
    sampler->llama = model;
    // The device would draw without the key.
    params.backend_sampling = params.backend_sampling && watermark == nullptr;
    sampler->params = std::make_shared<const common_params_sampling>(params);
    if (!sampler->attempt([&] { sampler->start(); })) {
        params.backend_sampling = sampler->stock->params.backend_sampling;
    }
    return sampler.release();
}

void common_sampler_free(common_sampler *gsmpl) { delete gsmpl; }

void common_sampler_accept(common_sampler *gsmpl, llama_token token, bool is_generated) {
    if (gsmpl == nullptr) {
        return;
    }
    if (gsmpl->attempt([&] { gsmpl->ours->accept(token, is_generated); })) {
        gsmpl->events.push_back(
            {is_generated ? Event::generated_token : Event::prompt_token, token});
    } else {
        common_sampler_accept(gsmpl->stock.get(), token, is_generated);
    }
}

void common_sampler_reset(common_sampler *gsmpl) {
    if (gsmpl == nullptr) {
        return;
    }
    // A draft model's sampler serves many requests. With one seed, they would all get one draft.
    const auto reseed = [&] {
        if (gsmpl->params->seed == LLAMA_DEFAULT_SEED && gsmpl->ours->has_drawn()) {
            gsmpl->ours->reseed(gsmpl->seed = seed_or_random(LLAMA_DEFAULT_SEED));
        }
    };
    if (!gsmpl->attempt(reseed)) {
        common_sampler_reset(gsmpl->stock.get());
        return;
    }
    gsmpl->ours->reset();
    // A draft model's sampler is reset for every draft, and has nothing that outlasts a reset.
    if (gsmpl->params->grammar.empty() && gsmpl->params->reasoning_budget_start.empty()) {
        gsmpl->events.clear();
    } else {
        gsmpl->events.push_back({Event::reset, LLAMA_TOKEN_NULL});
    }
}

common_sampler *common_sampler_clone(common_sampler *gsmpl) {
    auto clone = std::make_unique<common_sampler>();
    clone->copy_from(*gsmpl);
    return clone.release();
}

void common_sampler_copy(const common_sampler *src, common_sampler *dst) {
    if (src != nullptr && dst != nullptr && src != dst) {
        dst->copy_from(*src);
    }
}

void common_perf_print(const llama_context *ctx, const common_sampler *gsmpl) {
    common_perf_print(ctx, gsmpl != nullptr ? gsmpl->stock.get() : nullptr);
}

// Whoever asks for the chain may run it, and only the stock sampler has one.
llama_sampler *common_sampler_get(const common_sampler *gsmpl) {
    if (gsmpl != nullptr && !gsmpl->stock) {
        const_cast<common_sampler *>(gsmpl)->move_to_stock();
    }
    return gsmpl != nullptr ? common_sampler_get(gsmpl->stock.get()) : nullptr;
}

// Ours always applies the grammar first.
llama_token common_sampler_sample(common_sampler *gsmpl, llama_context *ctx, int idx,
                                  bool grammar_first) {
    llama_token token = LLAMA_TOKEN_NULL;
    return gsmpl->attempt([&] { token = gsmpl->ours->sample(ctx, idx); })
               ? token
               : common_sampler_sample(gsmpl->stock.get(), ctx, idx, grammar_first);
}

// With no distributions, or with a watermark, a draft token is accepted if it is the one drawn.
llama_tokens common_sampler_sample_and_accept_n_rejection(common_sampler *gsmpl, llama_context *ctx,
                                                          const std::vector<int> &idxs,
                                                          const llama_tokens &draft,
                                                          const std::vector<Candidates> &draft_q,
                                                          bool grammar_first) {
    const llama_vocab *vocab = llama_model_get_vocab(gsmpl->llama);
    llama_tokens tokens;
    for (size_t i = 0; i <= draft.size(); i++) {
        llama_token token = LLAMA_TOKEN_NULL;
        const auto verify = [&] {
            token = gsmpl->ours->verify(ctx, idxs.at(i), draft[i], draft_q[i]);
        };
        if (i >= draft_q.size() || watermark != nullptr) {
            token = common_sampler_sample(gsmpl, ctx, idxs.at(i), grammar_first);
            common_sampler_accept(gsmpl, token, true);
        } else if (gsmpl->attempt(verify)) {
            gsmpl->events.push_back({Event::generated_token, token});
        } else {
            const auto rest = [i](const auto &all) {
                return std::vector(all.begin() + i, all.end());
            };
            const llama_tokens more = common_sampler_sample_and_accept_n_rejection(
                gsmpl->stock.get(), ctx, rest(idxs), rest(draft), rest(draft_q), grammar_first);
            tokens.insert(tokens.end(), more.begin(), more.end());
            break;
        }
        tokens.push_back(token);
        // A replayed draft may end with an end token, and its caller then expects one token more.
        const bool ends_early = llama_vocab_is_eog(vocab, token) && i + 1 < draft.size();
        if (i == draft.size() || token != draft[i] || ends_early) {
            break;
        }
    }
    return tokens;
}

llama_tokens common_sampler_sample_and_accept_n(common_sampler *gsmpl, llama_context *ctx,
                                                const std::vector<int> &idxs,
                                                const llama_tokens &draft, bool grammar_first) {
    return common_sampler_sample_and_accept_n_rejection(gsmpl, ctx, idxs, draft, {}, grammar_first);
}

llama_tokens common_sampler_sample_and_accept_n(common_sampler *gsmpl, llama_context *ctx,
                                                const llama_tokens &draft, bool grammar_first) {
    std::vector<int> rows(draft.size() + 1);
    std::iota(rows.begin(), rows.end(), 0);
    return common_sampler_sample_and_accept_n(gsmpl, ctx, rows, draft, grammar_first);
}

uint32_t common_sampler_get_seed(const common_sampler *gsmpl) {
    return gsmpl->stock ? common_sampler_get_seed(gsmpl->stock.get()) : gsmpl->seed;
}

bool common_sampler_reasoning_budget_force(common_sampler *gsmpl) {
    if (gsmpl == nullptr || gsmpl->stock) {
        return gsmpl != nullptr && common_sampler_reasoning_budget_force(gsmpl->stock.get());
    }
    gsmpl->events.push_back({Event::end_of_reasoning, LLAMA_TOKEN_NULL});
    return gsmpl->ours->end_reasoning();
}

// Ours are always sorted.
llama_token_data_array *common_sampler_get_candidates(common_sampler *gsmpl, bool do_sort) {
    if (gsmpl->stock && gsmpl->stock->cur_p.data != nullptr) {
        return common_sampler_get_candidates(gsmpl->stock.get(), do_sort);
    }
    // A request that has moved to stock since its last draw has none.
    Candidates &found = gsmpl->candidates = gsmpl->ours ? gsmpl->ours->candidates() : Candidates();
    const auto is_drawn = [&](const auto &each) { return each.id == gsmpl->ours->last_drawn(); };
    const int64_t drawn = std::find_if(found.begin(), found.end(), is_drawn) - found.begin();
    gsmpl->candidate_array = {found.data(), found.size(), found.empty() ? -1 : drawn, true};
    return &gsmpl->candidate_array;
}

std::string common_sampler_print(const common_sampler *gsmpl) {
    return gsmpl->stock ? common_sampler_print(gsmpl->stock.get()) : "logits -> tokendraw ";
}

// The server calls neither of these two.
llama_token common_sampler_last(const common_sampler *gsmpl) {
    common_sampler_get(gsmpl);
    return common_sampler_last(gsmpl->stock.get());
}

std::string common_sampler_prev_str(common_sampler *gsmpl, llama_context *ctx, int n) {
    common_sampler_get(gsmpl);
    return common_sampler_prev_str(gsmpl->stock.get(), ctx, n);
}

// For n_probs: the likeliest tokens under the model's own softmax, and then `drawn`.
Candidates get_token_probabilities(llama_context *ctx, int idx, size_t n_top, llama_token drawn) {
    const size_t width = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    const float *row = llama_get_logits_ith(ctx, idx);
    const td_logits logits = one_row(row, width);
    std::vector<td_token_logprob> top(std::min(n_top, width));
    td_token_logprob own{static_cast<uint32_t>(drawn), 0};
    size_t count = top.size();
    // Stock also lists tokens at -inf, if there are too few others.
    if (is_sampled_on_device(ctx, idx) ||
        td_raw_logprobs(&logits, own.token, &own.logprob, top.data(), &count, nullptr) != TD_OK ||
        count < n_top) {
        return get_token_probabilities(ctx, idx, n_top);
    }
    top.push_back(own);
    Candidates found;
    for (const td_token_logprob &entry : top) {
        found.push_back(candidate(entry, row));
    }
    return found;
}
