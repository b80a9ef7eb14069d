// What the C tests share: a model whose tokens are given texts, and checks that end the program.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tokendraw.h>

static td_error error;

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, error.message);            \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == TD_OK)

static inline td_text text_of(const char *string) { return (td_text){string, strlen(string)}; }

// A token for each byte of the text. The info is the `user_data`.
static inline int64_t encode_bytes(void *user_data, const char *text, size_t length,
                                   td_encoding encoding, uint32_t *tokens, size_t capacity) {
    const td_model_info *info = user_data;
    (void)encoding;
    for (size_t place = 0; place < length && place < capacity; place++) {
        uint32_t id = 0;
        while (info->tokens[id].length != 1 || info->tokens[id].data[0] != text[place]) {
            if (++id == info->vocab_size) {
                return -1;
            }
        }
        tokens[place] = id;
    }
    return (int64_t)length;
}

static inline td_logits rows_of(const float *data, size_t rows, size_t width) {
    return (td_logits){.size = sizeof(td_logits), .data = data, .rows = rows, .width = width};
}
