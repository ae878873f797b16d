/* What the JSON cursor costs on token arrays, hash arrays and chat text, with each kernel. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/hash.h"
#include "io/json/kernels.h"
#include "io/json/writer.h"
#include "support/stopwatch.h"

/* Enough distinct input that the branch predictor cannot learn it. */
enum { ITEMS = 1 << 17, ROUNDS = 40, VOCABULARY = 150000 };

typedef enum { TOKENS, HASHES, TEXT } input_kind;

static void read_all(input_kind kind, const kvr_json_kernel *kernel, kvr_text input) {
    static kvr_tokens tokens;
    static kvr_hashes hashes;
    static kvr_buf storage;
    kvr_json json;
    kvr_json_start(&json, input);
    if (kind == TOKENS) {
        kvr_json_tokens_by(kernel, &json, &tokens, SIZE_MAX);
    } else if (kind == HASHES) {
        kvr_json_hashes_by(kernel, &json, &hashes, SIZE_MAX);
    } else {
        kvr_json_text(&json, &storage);
    }
    kvr_error error;
    if (kvr_json_finish(&json, &error) != KVR_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static double best_ns(input_kind kind, const kvr_json_kernel *kernel, const kvr_buf *input) {
    double best = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double start = cpu_ns();
        read_all(kind, kernel, kvr_buf_text(input));
        best = fmin(best, cpu_ns() - start);
    }
    return best;
}

static void measure_array(input_kind kind, const char *separator) {
    uint64_t seed = 1;
    kvr_buf input = {0};
    kvr_json_open(&input, '[');
    for (size_t i = 0; i < ITEMS; i++) {
        kvr_buf_puts(&input, i > 0 ? separator : "");
        if (kind == TOKENS) {
            kvr_json_put_u64(&input, (uint64_t)(VOCABULARY * pow(kvr_random_unit(&seed), 4)));
        } else {
            kvr_json_put_i64(&input, (int64_t)kvr_random(&seed));
        }
    }
    kvr_json_close(&input, ']');
    for (const kvr_json_kernel *const *kernel = kvr_json_kernels(); *kernel; kernel++) {
        printf("%s with '%s', %s: %.2f ns each\n", kind == TOKENS ? "tokens" : "hashes", separator,
               (*kernel)->name, best_ns(kind, *kernel, &input) / ITEMS);
    }
    kvr_buf_free(&input);
}

/* `rare` takes the place of one `common` in forty. */
static void measure_text(const char *name, const char *common, const char *rare) {
    uint64_t seed = 1;
    kvr_buf input = {0};
    kvr_buf_puts(&input, "\"");
    for (size_t i = 0; i < ITEMS; i++) {
        kvr_buf_puts(&input, kvr_random(&seed) % 40 == 0 ? rare : common);
    }
    kvr_buf_puts(&input, "\"");
    printf("%s: %.3f ns a byte\n", name, best_ns(TEXT, NULL, &input) / (double)input.size);
    kvr_buf_free(&input);
}

int main(void) {
    measure_array(TOKENS, ",");
    measure_array(TOKENS, ", ");
    measure_array(HASHES, ",");
    measure_array(HASHES, ", ");
    measure_text("plain text", "word ", "end. ");
    measure_text("text with line breaks", "word ", "end.\\n");
    measure_text("Chinese text", "\xe6\x96\x87", ", ");
    measure_text("escaped Chinese text", "\\u6587", ", ");
    return 0;
}
