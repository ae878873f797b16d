#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buf.h"
#include "replica/child.h"
#include "support/unit.h"

typedef struct {
    struct event_base *base;
    int fds[2];
    int value;
    kvr_buf output;
    bool ok;
} scene;

static void collect(void *context, kvr_text piece) {
    scene *s = context;
    kvr_buf_add(&s->output, piece.data, piece.size);
}

static void note_exit(void *context, bool ok) {
    scene *s = context;
    s->ok = ok;
}

static kvr_child *start(scene *s, bool (*work)(void *context, int out_fd)) {
    s->base = event_base_new();
    kvr_child_task task = {work, collect, note_exit, s, s->fds[1]};
    kvr_child *child = kvr_child_start(s->base, &task, NULL);
    assert_non_null(child);
    return child;
}

static void run_to_the_end(scene *s) {
    event_base_dispatch(s->base);
    event_base_free(s->base);
}

static bool repeat_value(void *context, int out_fd) {
    const scene *s = context;
    bool ok = true;
    for (int i = 0; ok && i < 100000; i++) {
        ok = kvr_write_to_fd(&out_fd, &s->value, sizeof s->value);
    }
    return ok;
}

TEST(it_sees_memory_as_it_was_at_the_start) {
    scene s = {.value = 1};
    start(&s, repeat_value);
    s.value = 2;
    run_to_the_end(&s);
    assert_true(s.ok);
    assert_int_equal(s.output.size, 100000 * sizeof s.value);
    assert_memory_equal(s.output.data + s.output.size - sizeof(int), &(int){1}, sizeof(int));
    kvr_buf_free(&s.output);
}

static bool has_only_the_kept_fd(void *context, int out_fd) {
    (void)out_fd;
    const scene *s = context;
    return fcntl(s->fds[0], F_GETFD) < 0 && fcntl(s->value, F_GETFD) < 0 &&
           fcntl(s->fds[1], F_GETFD) >= 0;
}

TEST(it_closes_what_it_inherits) {
    scene s = {0};
    assert_int_equal(pipe(s.fds), 0);
    s.value = fcntl(s.fds[0], F_DUPFD, 500);
    start(&s, has_only_the_kept_fd);
    run_to_the_end(&s);
    assert_true(s.ok);
}

static bool hang(void *context, int out_fd) {
    (void)out_fd;
    scene *s = context;
    return kvr_write_to_fd(&s->fds[1], "!", 1) && pause() == 0;
}

TEST(a_cancelled_one_has_failed) {
    scene s = {.ok = true};
    assert_int_equal(pipe(s.fds), 0);
    kvr_child *child = start(&s, hang);
    kvr_child_pause(child, true);
    kvr_child_cancel(child);
    run_to_the_end(&s);
    assert_false(s.ok);
}

TEST(it_dies_with_its_parent) {
    scene s = {0};
    char byte;
    assert_int_equal(pipe(s.fds), 0);
    pid_t parent = fork();
    if (parent == 0) {
        start(&s, hang);
        pause();
        _exit(EXIT_FAILURE);
    }
    close(s.fds[1]);
    assert_int_equal(read(s.fds[0], &byte, 1), 1);
    kill(parent, SIGKILL);
    waitpid(parent, NULL, 0);
    assert_int_equal(read(s.fds[0], &byte, 1), 0); /* no writer is left */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_sees_memory_as_it_was_at_the_start),
        cmocka_unit_test(it_closes_what_it_inherits),
        cmocka_unit_test(a_cancelled_one_has_failed),
        cmocka_unit_test(it_dies_with_its_parent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
