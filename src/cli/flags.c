#include "cli/flags.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/text.h"

enum { HELP_COLUMN = 30 };

int kvr_usage_error(const char *command, const char *format, ...) {
    kvr_buf message = {0};
    kvr_buf line = {0};
    va_list args;
    va_start(args, format);
    kvr_buf_vprintf(&message, format, args);
    va_end(args);
    kvr_log_escape(&line, kvr_buf_text(&message));
    const char *space = *command ? " " : "";
    fprintf(stderr, "kvroute%s%s: %s\nTry 'kvroute%s%s --help'.\n", space, command,
            kvr_buf_string(&line), space, command);
    kvr_buf_free(&message);
    kvr_buf_free(&line);
    return KVR_EXIT_USAGE;
}

static void print_help(const kvr_usage *usage) {
    printf("Usage: kvroute %s\n\n%s\n\nOptions:\n", usage->synopsis, usage->about);
    for (size_t i = 0; i < usage->flag_count; i++) {
        const kvr_flag *flag = &usage->flags[i];
        int width = printf("  --%s %s", flag->name, flag->value ? flag->value : "");
        printf("%*s%s\n", KVR_MAX(HELP_COLUMN - width, 2), "", flag->help);
    }
    printf("%-*sShow this text\n", HELP_COLUMN, "  --help");
}

static const kvr_flag *find_flag(const kvr_usage *usage, const char *command, kvr_text written) {
    size_t dashes = kvr_text_starts(written, "--") ? 2 : 1;
    kvr_text name = {written.data + dashes, written.size - dashes};
    const char *close = NULL;
    for (size_t i = 0; i < usage->flag_count; i++) {
        const kvr_flag *flag = &usage->flags[i];
        if (dashes == 2 && kvr_text_is(name, flag->name)) {
            return flag;
        }
        const char *rivals[] = {flag->name, close};
        close = kvr_text_suggest(name, rivals, close ? 2 : 1);
    }
    kvr_usage_error(command, "unknown flag %.*s%s%s%s", KVR_TEXT_ARG(written),
                    close ? "; did you mean --" : "", close ? close : "", close ? "?" : "");
    return NULL;
}

/* Returns NULL, or what the flag wanted instead. */
static const char *assign(const kvr_flag *flag, const char *value) {
    if (flag->integer) {
        return kvr_text_to_u64(kvr_text_of(value), flag->integer) ? NULL : "a whole number";
    }
    if (flag->number) {
        char *end;
        *flag->number = strtod(value, &end);
        bool good = end != value && *end == '\0' && isfinite(*flag->number) && *flag->number >= 0;
        return good ? NULL : "a number, 0 or more";
    }
    if (flag->words) {
        return KVR_PUSH(*flag->words, value) ? NULL : "more memory";
    }
    *flag->string = value;
    return NULL;
}

static bool is_flag(const char *word) {
    return word[0] == '-' && word[1] != '\0' && (word[1] < '0' || word[1] > '9');
}

/* Reads the flag at `argv[*at]`, and leaves `at` on its last value. */
static bool read_flag(const kvr_usage *usage, int argc, char **argv, int *at) {
    const char *word = argv[*at];
    size_t size = strcspn(word, "=");
    const kvr_flag *flag = find_flag(usage, argv[0], (kvr_text){word, size});
    if (!flag) {
        return false;
    }
    const char *value = word[size] == '=' ? word + size + 1 : NULL;
    if (flag->on) {
        if (value) {
            kvr_usage_error(argv[0], "--%s takes no value", flag->name);
        }
        *flag->on = true;
        return !value;
    }
    do {
        if (!value && *at + 1 < argc && !is_flag(argv[*at + 1])) {
            value = argv[++*at];
        }
        if (!value) {
            kvr_usage_error(argv[0], "--%s needs a value: %s", flag->name, flag->value);
            return false;
        }
        const char *wanted = assign(flag, value);
        if (wanted) {
            kvr_usage_error(argv[0], "--%s needs %s, not '%s'", flag->name, wanted, value);
            return false;
        }
        value = NULL;
    } while (flag->words && *at + 1 < argc && !is_flag(argv[*at + 1]));
    return true;
}

bool kvr_flags_parse(const kvr_usage *usage, int argc, char **argv, int *exit_status) {
    bool wants_operand = usage->operand_name != NULL;
    *exit_status = KVR_EXIT_USAGE;
    for (int at = 1; at < argc; at++) {
        if (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0) {
            print_help(usage);
            *exit_status = 0;
            return false;
        }
        if (is_flag(argv[at])) {
            if (!read_flag(usage, argc, argv, &at)) {
                return false;
            }
        } else if (wants_operand) {
            *usage->operand = argv[at];
            wants_operand = false;
        } else {
            kvr_usage_error(argv[0], "unexpected argument '%s'", argv[at]);
            return false;
        }
    }
    if (wants_operand) {
        kvr_usage_error(argv[0], "%s is missing", usage->operand_name);
        return false;
    }
    *exit_status = 0;
    return true;
}
