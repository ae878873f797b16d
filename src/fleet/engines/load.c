#include "fleet/engines/load.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/cut.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "fleet/engines/traits.h"

/* ---- Prometheus text ---- */

/* Returns the name at the start of `line`, and leaves what follows it. */
static kvr_text cut_name(kvr_text *line) {
    kvr_text name = {line->data, 0};
    while (name.size < line->size && name.data[name.size] != '{' && name.data[name.size] != ' ') {
        name.size++;
    }
    *line = (kvr_text){line->data + name.size, line->size - name.size};
    return name;
}

/* Reads the next label of `rest`, which starts at its '{' or after the label before. When it
 * returns false, `rest` is what follows the labels, or is empty if they are malformed. */
static bool next_label(kvr_text *rest, kvr_pair *label) {
    const char *at = rest->data;
    const char *end = at + rest->size;
    if (at == end || !strchr("{,}", *at)) {
        return false;
    }
    while (at < end && (*at == '{' || *at == ',' || *at == ' ')) {
        at++;
    }
    if (at < end && *at == '}') {
        *rest = (kvr_text){at + 1, (size_t)(end - at - 1)};
        return false;
    }
    const char *equals = memchr(at, '=', (size_t)(end - at));
    const char *value = equals && end - equals >= 3 && equals[1] == '"' ? equals + 2 : end;
    const char *quote = value;
    while (quote < end && *quote != '"') {
        quote += *quote == '\\' && quote + 1 < end ? 2 : 1;
    }
    if (!equals || quote == end) {
        rest->size = 0;
        return false;
    }
    *label = (kvr_pair){{at, (size_t)(equals - at)}, {value, (size_t)(quote - value)}};
    *rest = (kvr_text){quote + 1, (size_t)(end - quote - 1)};
    return true;
}

/* Absent if there is no such label. */
static kvr_text label_value(kvr_text labels, kvr_text name) {
    for (kvr_pair label; next_label(&labels, &label);) {
        if (kvr_text_equal(label.name, name)) {
            return label.value;
        }
    }
    return (kvr_text){0};
}

/* False if the label is absent, which gives 0, or is no number. */
static bool label_number(kvr_text labels, const char *name, uint64_t *number) {
    return kvr_text_to_u64(label_value(labels, kvr_text_of(name)), number);
}

static bool label_rank(kvr_text labels, uint64_t *dp_rank) {
    return label_number(labels, "dp_rank", dp_rank) || label_number(labels, "engine", dp_rank);
}

/* NaN unless it is finite. A timestamp may follow it. */
static double parse_number(kvr_text text) {
    char digits[64] = {0};
    if (text.size > 0) {
        memcpy(digits, text.data, KVR_MIN(text.size, sizeof digits - 1));
    }
    char *rest;
    double value = strtod(digits, &rest);
    return rest != digits && strchr(" \t\r", *rest) && isfinite(value) ? value : NAN;
}

double kvr_figure_parse(kvr_text text) {
    double value = parse_number(text);
    return value >= 0 ? value : NAN;
}

static kvr_text after_labels(kvr_text rest) {
    for (kvr_pair label; next_label(&rest, &label);) {
    }
    return rest;
}

/* ---- Load ---- */

void kvr_engine_load_free(kvr_engine_load *load) {
    free(load->ranks.items);
    free(load->adapters.items);
    *load = (kvr_engine_load){0};
}

void kvr_engine_load_clear(kvr_engine_load *load) {
    load->ranks.count = load->adapters.count = 0;
    load->kind = KVR_ENGINE_OTHER;
    load->started_s = NAN;
    load->asleep = false;
    load->adapter_slots = 0;
}

static kvr_rank_load *rank_load(kvr_engine_load *load, uint64_t dp_rank) {
    for (size_t i = 0; i < load->ranks.count; i++) {
        if (load->ranks.items[i].dp_rank == dp_rank) {
            return &load->ranks.items[i];
        }
    }
    bool added = dp_rank <= UINT32_MAX && load->ranks.count < KVR_MAX_ENGINE_RANKS &&
                 KVR_PUSH(load->ranks, (kvr_rank_load){(uint32_t)dp_rank, NAN, NAN, NAN, NAN});
    return added ? &load->ranks.items[load->ranks.count - 1] : NULL;
}

/* A rank can have several samples of a figure: SGLang repeats it for each tensor-parallel
 * process, and gives parts of it by priority beside the total. The largest is the rank's. */
void kvr_engine_load_note(kvr_engine_load *load, uint64_t dp_rank, kvr_load_figure figure,
                          double value) {
    kvr_rank_load *rank = rank_load(load, dp_rank);
    if (!rank || isnan(value)) {
        return;
    }
    if (figure == KVR_FIGURE_RUNNING) {
        rank->running = fmax(rank->running, value);
    } else if (figure == KVR_FIGURE_WAITING) {
        rank->waiting = fmax(rank->waiting, value);
    } else if (figure == KVR_FIGURE_KV_USAGE) {
        rank->kv_usage = fmax(rank->kv_usage, fmin(value, 1));
    } else if (value >= 1 && value <= 0x1p53) {
        rank->capacity_tokens = fmax(rank->capacity_tokens, value);
    }
}

/* Past the limit, the least recently used makes room. */
static void note_adapter(kvr_engine_load *load, kvr_adapter_use use) {
    kvr_adapter_use *slot = NULL;
    for (size_t i = 0; i < load->adapters.count; i++) {
        kvr_adapter_use *known = &load->adapters.items[i];
        if (known->name_hash == use.name_hash) {
            known->used_s = fmax(known->used_s, use.used_s);
            return;
        }
        slot = !slot || known->used_s < slot->used_s ? known : slot;
    }
    bool added = load->adapters.count < KVR_MAX_ACTIVE_ADAPTERS && KVR_PUSH(load->adapters, use);
    if (!added && slot && slot->used_s < use.used_s) {
        *slot = use;
    }
}

static void note_adapters(kvr_engine_load *load, kvr_text labels, double used_s) {
    label_number(labels, "max_lora", &load->adapter_slots);
    for (kvr_pair label; next_label(&labels, &label);) {
        bool lists = kvr_text_is(label.name, "running_lora_adapters") ||
                     kvr_text_is(label.name, "waiting_lora_adapters");
        while (lists && label.value.size > 0) {
            kvr_text name = kvr_text_cut(&label.value, ',');
            note_adapter(load, (kvr_adapter_use){kvr_text_hash(name, 0), used_s});
        }
    }
}

bool kvr_engine_load_has_adapter(const kvr_engine_load *load, kvr_text name) {
    uint64_t name_hash = kvr_text_hash(name, 0);
    double used_s = NAN;
    for (size_t i = 0; i < load->adapters.count && isnan(used_s); i++) {
        const kvr_adapter_use *use = &load->adapters.items[i];
        used_s = use->name_hash == name_hash ? use->used_s : NAN;
    }
    uint64_t newer = 0;
    for (size_t i = 0; i < load->adapters.count; i++) {
        newer += load->adapters.items[i].used_s > used_s;
    }
    return !isnan(used_s) && newer < load->adapter_slots;
}

static double configured_capacity(kvr_text labels) {
    uint64_t tokens = 0;
    uint64_t blocks = 0;
    uint64_t block_size = 0;
    label_number(labels, "kv_cache_size_tokens", &tokens);
    label_number(labels, "num_gpu_blocks", &blocks);
    label_number(labels, "block_size", &block_size);
    return tokens > 0 ? (double)tokens : (double)blocks * (double)block_size;
}

/* `rest` follows the series' name. */
static void read_sample(kvr_engine_load *load, kvr_load_figure figure, kvr_text rest) {
    double value = kvr_figure_parse(after_labels(rest));
    uint64_t dp_rank = 0;
    if (isnan(value)) {
        return;
    }
    label_rank(rest, &dp_rank);
    if (figure == KVR_FIGURE_STARTED) {
        load->started_s = value;
    } else if (figure == KVR_FIGURE_SLEEP_STATE) {
        load->asleep |=
            value == 0 && kvr_text_is(label_value(rest, kvr_text_of("sleep_state")), "awake");
    } else if (figure == KVR_FIGURE_ADAPTERS) {
        note_adapters(load, rest, value);
    } else if (figure == KVR_FIGURE_CACHE_CONFIG) {
        kvr_engine_load_note(load, dp_rank, KVR_FIGURE_CAPACITY, configured_capacity(rest));
    } else {
        kvr_engine_load_note(load, dp_rank, figure, value);
    }
}

/* Most lines are histogram buckets, which no engine's table names. */
static bool is_skipped(kvr_text name) {
    return name.size == 0 || name.data[0] == '#' ||
           (name.size > 7 && memcmp(name.data + name.size - 7, "_bucket", 7) == 0);
}

static void read_line(kvr_engine_load *load, kvr_text line) {
    kvr_text name = cut_name(&line);
    if (is_skipped(name)) {
        return;
    }
    if (kvr_text_is(name, "process_start_time_seconds")) {
        read_sample(load, KVR_FIGURE_STARTED, line);
    }
    for (kvr_engine_kind kind = 0; kvr_traits_at(kind); kind++) {
        for (const kvr_series *series = kvr_traits_at(kind)->series; series && series->name;
             series++) {
            if (series->name[0] == name.data[0] && kvr_text_is(name, series->name)) {
                load->kind = kind;
                read_sample(load, series->figure, line);
                return;
            }
        }
    }
}

void kvr_engine_load_read(kvr_engine_load *load, kvr_text metrics) {
    kvr_engine_load_clear(load);
    while (metrics.size > 0) {
        read_line(load, kvr_text_cut(&metrics, '\n'));
    }
}

/* ---- Series that the operator names ---- */

kvr_status kvr_metric_selector_check(const char *selector, kvr_error *error) {
    kvr_text rest = kvr_text_of(selector);
    kvr_text name = cut_name(&rest);
    size_t plain =
        strspn(selector, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:");
    bool is_whole = after_labels(rest).data == rest.data + rest.size &&
                    (rest.size == 0 || rest.data[rest.size - 1] == '}');
    if (name.size == 0 || plain != name.size || !is_whole) {
        return kvr_fail(error, KVR_EINVAL,
                        "'%.100s' is no series; write NAME or NAME{LABEL=\"VALUE\"}", selector);
    }
    return KVR_OK;
}

static bool matches(const char *selector, kvr_text name, kvr_text labels) {
    if (strncmp(selector, name.data, name.size) != 0) {
        return false;
    }
    kvr_text wanted = kvr_text_of(selector);
    bool same = cut_name(&wanted).size == name.size;
    for (kvr_pair label; same && next_label(&wanted, &label);) {
        same = kvr_text_equal(label_value(labels, label.name), label.value);
    }
    return same;
}

void kvr_metrics_select(kvr_text metrics, const kvr_metric_selectors *selectors,
                        kvr_selected_fn selected, void *context) {
    while (metrics.size > 0) {
        kvr_text rest = kvr_text_cut(&metrics, '\n');
        kvr_text name = cut_name(&rest);
        for (size_t i = 0; i < selectors->count; i++) {
            double value =
                matches(selectors->items[i], name, rest) ? parse_number(after_labels(rest)) : NAN;
            uint64_t dp_rank;
            if (!isnan(value)) {
                selected(context, i, label_rank(rest, &dp_rank) ? &dp_rank : NULL, value);
            }
        }
    }
}
