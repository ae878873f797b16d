/* Sliced tasks, mailboxes, the line writer and the count of CPUs. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/text.h"
#include "io/loop/cpus.h"
#include "io/loop/line_writer.h"
#include "io/loop/mailbox.h"
#include "io/loop/task.h"
#include "support/loopback.h"

static struct event_base *base;

static bool count_for_ever(void *count, double now_s) {
    (void)now_s;
    ++*(int *)count;
    return true;
}

TEST(endless_tasks_take_turns_and_let_the_loop_turn) {
    int counts[2] = {0};
    kvr_task tasks[2] = {{.base = base, .work = count_for_ever, .context = &counts[0]},
                         {.base = base, .work = count_for_ever, .context = &counts[1]}};
    kvr_task_wake(&tasks[0]);
    kvr_task_wake(&tasks[1]);
    assert_int_equal(counts[0], 0);
    RUN_UNTIL(base, counts[1] > 100);
    assert_in_range(counts[0], counts[1], counts[1] + 1);
    kvr_task_cancel(&tasks[0]);
    kvr_task_cancel(&tasks[1]);
    assert_int_equal(event_base_loop(base, EVLOOP_ONCE), 1); /* it has no event left */
}

enum { SENDERS = 3, LETTERS = 20000 };

typedef struct {
    kvr_mail mail;
    int sender;
    int serial;
} letter;

static letter letters[SENDERS][LETTERS];
static int received[SENDERS];
static kvr_mailbox *receiver;

static void receive(kvr_mail *mail) {
    letter *got = KVR_OWNER(mail, letter, mail);
    assert_int_equal(got->serial, received[got->sender]++);
}

static void send_all(kvr_mail *mail) {
    int sender = KVR_OWNER(mail, letter, mail)->sender;
    for (int i = 0; i < LETTERS; i++) {
        letters[sender][i] = (letter){{.deliver = receive}, sender, i};
        kvr_mailbox_post(receiver, &letters[sender][i].mail);
    }
}

TEST(mail_from_several_threads_comes_once_and_in_order) {
    receiver = kvr_mailbox_new(base);
    kvr_mailbox *threads[SENDERS];
    letter starts[SENDERS];
    for (int i = 0; i < SENDERS; i++) {
        threads[i] = kvr_mailbox_new_thread("sender");
        starts[i] = (letter){{.deliver = send_all}, i, 0};
        kvr_mailbox_post(threads[i], &starts[i].mail);
    }
    for (int i = 0; i < SENDERS; i++) {
        RUN_UNTIL(base, received[i] == LETTERS);
        kvr_mailbox_free(threads[i]);
    }
    kvr_mailbox_free(receiver);
}

static bool has_read(int fd, kvr_buf *into, size_t size) {
    char bytes[4096];
    for (ssize_t count; (count = read(fd, bytes, sizeof bytes)) > 0;) {
        kvr_buf_add(into, bytes, (size_t)count);
    }
    return into->size >= size;
}

TEST(a_pipe_that_nobody_reads_costs_whole_lines_and_no_wait) {
    enum { LINES = 50000, LINE_BYTES = 8 };
    char path[64];
    snprintf(path, sizeof path, "/tmp/kvroute-lines-%d", getpid());
    assert_int_equal(mkfifo(path, 0600), 0);
    kvr_line_writer *writer =
        kvr_line_writer_open(&(kvr_line_writer_options){.path = path, .max_bytes = 100000}, NULL);
    kvr_buf kept = {0};
    for (int i = 0; i < LINES; i++) {
        char line[16];
        snprintf(line, sizeof line, "%07d\n", i);
        kvr_buf_puts(&kept, kvr_line_writer_put(writer, kvr_text_of(line)) ? line : "");
    }
    assert_int_equal(kept.size, 100000);
    assert_int_equal(kvr_line_writer_get_stats(writer).dropped, LINES - kept.size / LINE_BYTES);
    int fd = open(path, O_RDONLY | O_NONBLOCK);
    kvr_buf got = {0};
    RUN_UNTIL(base, has_read(fd, &got, kept.size));
    assert_string_equal(kvr_buf_string(&got), kvr_buf_string(&kept));
    RUN_UNTIL(base, kvr_line_writer_get_stats(writer).written == kept.size / LINE_BYTES);
    kvr_line_writer_close(writer, 30);
    close(fd);
    unlink(path);
    kvr_buf_free(&got);
    kvr_buf_free(&kept);
}

static void assert_file(const char *path, const char *wanted) {
    kvr_buf got = {0};
    assert_int_equal(kvr_buf_read_file(&got, path, 100, NULL), KVR_OK);
    assert_string_equal(kvr_buf_string(&got), wanted);
    kvr_buf_free(&got);
    unlink(path);
}

TEST(a_rotated_file_is_reopened_and_closing_writes_the_rest) {
    char path[] = "/tmp/kvroute-lines-XXXXXX";
    char rotated[64];
    close(mkstemp(path));
    snprintf(rotated, sizeof rotated, "%s.1", path);
    kvr_line_writer *writer = kvr_line_writer_open(&(kvr_line_writer_options){.path = path}, NULL);
    kvr_line_writer_put(writer, kvr_text_of("old\n"));
    RUN_UNTIL(base, kvr_line_writer_get_stats(writer).written == 1);
    assert_int_equal(rename(path, rotated), 0);
    kvr_line_writer_reopen(writer);
    kvr_line_writer_put(writer, kvr_text_of("new\n"));
    kvr_line_writer_close(writer, 30);
    assert_file(rotated, "old\n");
    assert_file(path, "new\n");
}

TEST(a_full_disk_is_counted_and_named) {
    kvr_line_writer *writer =
        kvr_line_writer_open(&(kvr_line_writer_options){.path = "/dev/full"}, NULL);
    kvr_line_writer_put(writer, kvr_text_of("lost\n"));
    RUN_UNTIL(base, kvr_line_writer_get_stats(writer).dropped == 1);
    assert_int_equal(kvr_line_writer_get_stats(writer).error, ENOSPC);
    kvr_line_writer_close(writer, 30);
}

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *walk) {
    (void)facts, (void)type, (void)walk;
    return remove(path);
}

TEST(the_tightest_quota_of_any_cgroup_version_or_ancestor_counts) {
    static const char *const entries[][2] = {{"cpu.max", "800000 100000\n"},
                                             {"pod", NULL},
                                             {"pod/cpu.max", "250000 100000\n"},
                                             {"pod/app", NULL},
                                             {"pod/app/cpu.max", "max 100000\n"},
                                             {"cpu,cpuacct", NULL},
                                             {"cpu,cpuacct/cpu.cfs_quota_us", "150000\n"},
                                             {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                                             {"cpu", NULL},
                                             {"cpu/cpu.cfs_quota_us", "-1\n"},
                                             {"cpu/cpu.cfs_period_us", "100000\n"}};
    char root[] = "/tmp/kvroute-cgroups-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (size_t i = 0; i < KVR_COUNT(entries); i++) {
        char path[96];
        snprintf(path, sizeof path, "%s/%s", root, entries[i][0]);
        FILE *file = entries[i][1] ? fopen(path, "w") : NULL;
        assert_true(file ? fputs(entries[i][1], file) >= 0 && fclose(file) == 0
                         : mkdir(path, 0700) == 0);
    }
    assert_true(kvr_cgroup_cpu_quota("0::/\n", root) == 8);
    assert_true(kvr_cgroup_cpu_quota("0::/pod/app\n", root) == 2.5);
    assert_true(kvr_cgroup_cpu_quota("5:memory:/x\n4:cpu,cpuacct:/docker/unseen\n", root) == 1.5);
    assert_true(isinf(kvr_cgroup_cpu_quota("4:cpu:/\nnonsense\n", root)));
    assert_int_equal(nftw(root, remove_entry, 4, FTW_DEPTH), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(endless_tasks_take_turns_and_let_the_loop_turn),
        cmocka_unit_test(mail_from_several_threads_comes_once_and_in_order),
        cmocka_unit_test(a_pipe_that_nobody_reads_costs_whole_lines_and_no_wait),
        cmocka_unit_test(a_rotated_file_is_reopened_and_closing_writes_the_rest),
        cmocka_unit_test(a_full_disk_is_counted_and_named),
        cmocka_unit_test(the_tightest_quota_of_any_cgroup_version_or_ancestor_counts),
    };
    base = event_base_new();
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    event_base_free(base);
    return failed;
}
