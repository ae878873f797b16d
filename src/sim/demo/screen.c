#include "sim/demo/screen.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/text.h"

enum { BAR_CELLS = 20 };

static void pause_for_reader(kvr_stage *stage, double seconds) {
    if (isatty(STDOUT_FILENO)) {
        kvr_stage_wait(stage, seconds);
    }
}

static bool has_colours(void) {
    return isatty(STDOUT_FILENO) && kvr_text_of(getenv("NO_COLOR")).size == 0 &&
           !kvr_text_is(kvr_text_of(getenv("TERM")), "dumb");
}

static void print_marked(const char *line) {
    static const char *const codes[] = {"0", "0;1", "0;2", "0;32", "0;33", "0;36"};
    bool colours = has_colours();
    for (; *line; line++) {
        size_t mark = (size_t)(*line - KVR_PLAIN[0]);
        if (mark >= KVR_COUNT(codes)) {
            putchar(*line);
        } else if (colours) {
            printf("\033[%sm", codes[mark]);
        }
    }
    fflush(stdout);
}

void kvr_screen_line(kvr_stage *stage, const char *format, ...) {
    if (!kvr_stage_running(stage)) {
        return;
    }
    kvr_buf line = {0};
    va_list args;
    va_start(args, format);
    kvr_buf_vprintf(&line, format, args);
    va_end(args);
    kvr_buf_puts(&line, KVR_PLAIN "\n");
    print_marked(kvr_buf_string(&line));
    kvr_buf_free(&line);
    pause_for_reader(stage, 0.06);
}

void kvr_screen_heading(kvr_stage *stage, int number, const char *title) {
    pause_for_reader(stage, 0.7);
    kvr_screen_line(stage, "\n" KVR_CYAN "%d. " KVR_BOLD "%s", number, title);
}

void kvr_screen_verify(kvr_stage *stage, bool holds, const char *claim) {
    kvr_stage_expect(stage, holds, claim);
    kvr_screen_line(stage, "   " KVR_GREEN "✓ " KVR_PLAIN "%s", claim);
}

kvr_bar kvr_screen_bar(double gpu_share, double host_share) {
    kvr_bar bar;
    size_t size = 0;
    for (int cell = 0; cell < BAR_CELLS; cell++) {
        double place = (cell + 0.5) / BAR_CELLS;
        const char *glyph = place < gpu_share                ? KVR_GREEN "█"
                            : place < gpu_share + host_share ? KVR_YELLOW "▒"
                                                             : KVR_DIM "·";
        size += (size_t)snprintf(bar.text + size, sizeof bar.text - size, "%s", glyph);
    }
    snprintf(bar.text + size, sizeof bar.text - size, KVR_PLAIN);
    return bar;
}
