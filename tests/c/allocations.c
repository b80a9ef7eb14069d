// Prints how often 1,000 draws allocate, after as many in which the thread's buffers may grow.
// It is linked with --wrap for each of these functions.

#include "check.h"

static int allocations;

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp,
// bugprone-macro-parentheses)
#define COUNTED(result, name, parameters, arguments)                                               \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters {                                                              \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }
COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(void *, realloc, (void *old, size_t size), (old, size))
COUNTED(int, posix_memalign, (void **place, size_t align, size_t size), (place, align, size))
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses)

enum { WIDTH = 5000 };

int main(void) {
    static float row[WIDTH];
    for (int token = 0; token < WIDTH; token++) {
        row[token] = (float)(token * 7919 % 1009) / 100;
    }
    const td_model_info info = {.size = sizeof info, .vocab_size = WIDTH};
    const td_body body = {.size = sizeof body, .json = text_of("{}"), .dialect = "llamacpp"};
    const td_logits logits = rows_of(row, 1, WIDTH);
    td_model *model;
    td_request *request;
    td_sampler *sampler;
    uint32_t token;
    OK(td_model_new(&info, &model, &error));
    OK(td_request_parse(model, &body, &request, &error));
    OK(td_sampler_new(request, 0, &sampler, &error));
    OK(td_sampler_sample(sampler, &logits, &token, &error));
    CHECK(allocations > 0);
    int in_draws = 0;
    for (int draw = 0; draw < 2000; draw++) {
        OK(td_sampler_accept(sampler, &token, 1, &error));
        allocations = 0;
        OK(td_sampler_sample(sampler, &logits, &token, &error));
        in_draws += draw < 1000 ? 0 : allocations;
    }
    printf("%d\n", in_draws);
    return 0;
}
