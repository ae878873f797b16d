#include "core/base/prom.h"

#include <math.h>
#include <stdio.h>

void kvr_prom_family(kvr_prom *prom, const char *name, kvr_metric_type type, const char *help) {
    static const char *const types[] = {"counter", "gauge", "histogram"};
    prom->family = name;
    kvr_buf_printf(prom->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, types[type]);
}

/* The size of the UTF-8 character at `bytes`, or 0 if there is none. */
static size_t character_size(const unsigned char *bytes) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (bytes[0] < 0x80) {
        return 1;
    }
    size_t size = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    uint32_t code = bytes[0] & (0xffU >> size);
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return bytes[0] >= 0xc0 && code >= least[size] && code <= 0x10ffff && !surrogate ? size : 0;
}

/* One byte that is not UTF-8 would make Prometheus drop the whole scrape. Such a byte is spelt
 * out, so that two values stay two series. */
static void put_label(kvr_buf *out, char lead, const char *name, const char *value) {
    kvr_buf_add(out, &lead, 1);
    kvr_buf_puts(out, name);
    kvr_buf_puts(out, "=\"");
    for (size_t size; *value; value += size ? size : 1) {
        size = character_size((const unsigned char *)value);
        if (size == 0) {
            kvr_buf_printf(out, "\\\\x%02x", (unsigned char)*value);
        } else if (*value == '\n' || *value == '"' || *value == '\\') {
            kvr_buf_add(out, "\\", 1);
            kvr_buf_add(out, *value == '\n' ? "n" : value, 1);
        } else {
            kvr_buf_add(out, value, size);
        }
    }
    kvr_buf_puts(out, "\"");
}

static void put_value(kvr_buf *out, double value) {
    if (value >= 0 && value < 0x1p63 && value == floor(value)) {
        kvr_buf_put_u64(out, (uint64_t)value);
    } else if (isinf(value)) {
        kvr_buf_puts(out, value > 0 ? "+Inf" : "-Inf");
    } else {
        kvr_buf_printf(out, "%.15g", value);
    }
}

static void put_line(kvr_prom *prom, const char *suffix, const char *const *labels,
                     const char *bound, double value) {
    char lead = '{';
    kvr_buf_puts(prom->out, prom->family);
    kvr_buf_puts(prom->out, suffix);
    for (; labels && *labels; labels += 2, lead = ',') {
        put_label(prom->out, lead, labels[0], labels[1]);
    }
    if (bound) {
        put_label(prom->out, lead, "le", bound);
    }
    kvr_buf_puts(prom->out, bound || lead == ',' ? "} " : " ");
    put_value(prom->out, value);
    kvr_buf_puts(prom->out, "\n");
}

void kvr_prom_sample(kvr_prom *prom, const char *const *labels, double value) {
    if (!isnan(value)) {
        put_line(prom, "", labels, NULL, value);
    }
}

void kvr_prom_single(kvr_prom *prom, const char *name, kvr_metric_type type, const char *help,
                     double value) {
    kvr_prom_family(prom, name, type, help);
    kvr_prom_sample(prom, NULL, value);
}

void kvr_prom_histogram(kvr_prom *prom, const char *const *labels, const kvr_histogram *histogram) {
    uint64_t total = 0;
    for (size_t i = 0; i <= histogram->bound_count; i++) {
        char bound[32] = "+Inf";
        if (i < histogram->bound_count) {
            snprintf(bound, sizeof bound, "%g", histogram->bounds[i]);
        }
        total += histogram->counts[i];
        put_line(prom, "_bucket", labels, bound, (double)total);
    }
    put_line(prom, "_sum", labels, NULL, histogram->sum);
    put_line(prom, "_count", labels, NULL, (double)total);
}
