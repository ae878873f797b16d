/* The proxy under a closed-loop load. One thread plays the engine and all the clients, and sends a
 * stream's next chunk as soon as the last has come through, so each chunk is a read and a write of
 * its own. It prints the proxy's CPU time, all threads, the kernel's share included.
 *
 * Usage: relay_bench [COMMAND...]. Each is a shell command that execs a proxy, listening at $PROXY
 * in front of $ENGINE. The default is kvroute, with one I/O thread and with four. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/text.h"
#include "io/net/conn.h"
#include "io/net/descriptors.h"

enum { MAX_CLIENTS = 1000, MAX_FD = 8192, PROMPT_BYTES = 18000, EVENTS = 1024 };

static const double WARM_S = 0.5;
static const double MEASURED_S = 2;

#define SERVE "exec build/kvroute serve --listen 127.0.0.1:0 --proxy $PROXY --worker http://$ENGINE"

static const char CHUNK[] =
    "data: "
    "{\"id\":\"chatcmpl-0123456789abcdef\",\"object\":\"chat.completion.chunk\",\"created\":1,"
    "\"model\":\"m\",\"choices\":[{\"index\":0,\"delta\":{\"content\":\"tick\"},\"logprobs\":null,"
    "\"finish_reason\":null}]}\n\n";
static const char COMPLETION[] =
    "{\"id\":\"c\",\"choices\":[{\"index\":0,\"message\":{\"role\":\"assistant\",\"content\":"
    "\"tick\"}}],\"usage\":{\"prompt_tokens\":4000,\"completion_tokens\":1}}\n\n";
static const char MODELS[] = "{\"data\":[{\"id\":\"m\",\"owned_by\":\"vllm\",\"root\":\"m\"}]}";

typedef struct {
    const char *name;
    int clients;
    int chunks; /* in each reply; 0 asks for a whole one */
} workload;

typedef struct {
    int fd;
    int engine_fd; /* that carries its stream */
    int chunks_left;
} client;

/* By descriptor: a client's, or else one of the engine's. */
static struct {
    client *owner;
    kvr_buf input;
    bool is_open;
} sockets[MAX_FD];

static client clients[MAX_CLIENTS];
static workload load;
static uint64_t delivered;
static int poller;
static int listener;
static pid_t proxy; /* 0 unless it runs */

static void require(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "relay_bench: %s (%s)\n", what, strerror(errno));
        if (proxy > 0) {
            kill(proxy, SIGKILL);
        }
        exit(EXIT_FAILURE);
    }
}

static void say(int fd, const kvr_buf *bytes) {
    send(fd, bytes->data, bytes->size, MSG_NOSIGNAL);
}

static void watch(int fd, client *owner) {
    require(fd >= 0 && fd < MAX_FD, "no descriptor");
    kvr_socket_tune(fd);
    sockets[fd].owner = owner;
    sockets[fd].is_open = true;
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
}

static void drop(int fd) {
    close(fd);
    kvr_buf_free(&sockets[fd].input);
    sockets[fd].is_open = false;
}

/* ---- The engine ---- */

static void send_chunk(client *to, const char *head) {
    static kvr_buf out;
    kvr_buf_clear(&out);
    kvr_buf_printf(&out, "%s%zx\r\n%s\r\n", head, strlen(CHUNK), CHUNK);
    kvr_buf_puts(&out, --to->chunks_left > 0 ? "" : "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
    say(to->engine_fd, &out);
}

static void respond(int fd, int status, const char *body) {
    kvr_buf out = {0};
    kvr_buf_printf(
        &out, "HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
        status, strlen(body), body);
    say(fd, &out);
    kvr_buf_free(&out);
}

static size_t number_in_head(const char *head, const char *end, const char *name) {
    const char *at = memmem(head, (size_t)(end - head), name, strlen(name));
    return at ? strtoul(at + strlen(name), NULL, 10) : 0;
}

static void on_request_bytes(int fd, kvr_buf *input) {
    const char *head = kvr_buf_string(input);
    const char *end = strstr(head, "\r\n\r\n");
    if (!end ||
        input->size < (size_t)(end - head) + 4 + number_in_head(head, end, "Content-Length: ")) {
        return;
    }
    kvr_text request = kvr_buf_text(input);
    if (kvr_text_starts(request, "POST /v1/chat/completions ") && load.chunks > 0) {
        client *to = &clients[number_in_head(head, end, "X-Client: ")];
        *to = (client){to->fd, fd, load.chunks};
        send_chunk(to, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                       "Transfer-Encoding: chunked\r\n\r\n");
    } else if (kvr_text_starts(request, "POST /v1/chat/completions ")) {
        respond(fd, 200, COMPLETION);
    } else {
        bool is_known =
            kvr_text_starts(request, "GET /health ") || kvr_text_starts(request, "GET /v1/models ");
        respond(fd, is_known ? 200 : 404, is_known ? MODELS : "{}");
    }
    kvr_buf_clear(input);
}

/* ---- The clients ---- */

/* One of 20 system prompts, and then a question that no other chat has. */
static void ask(const client *from) {
    static kvr_buf body;
    static kvr_buf out;
    static unsigned serial;
    serial++;
    kvr_buf_clear(&body);
    kvr_buf_clear(&out);
    kvr_buf_printf(&body,
                   "{\"model\":\"m\",\"stream\":%s,\"messages\":[{\"role\":\"system\",\"content\":"
                   "\"%-*u\"},{\"role\":\"user\",\"content\":\"%-*u\"}]}",
                   load.chunks > 0 ? "true" : "false", PROMPT_BYTES * 3 / 4, serial % 20,
                   PROMPT_BYTES / 4, serial);
    kvr_buf_printf(&out,
                   "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nX-Client: %td\r\n"
                   "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                   from - clients, body.size, kvr_buf_string(&body));
    say(from->fd, &out);
}

static bool ends_with(const kvr_buf *bytes, const char *tail) {
    return bytes->size >= strlen(tail) &&
           memcmp(bytes->data + bytes->size - strlen(tail), tail, strlen(tail)) == 0;
}

static void on_reply_bytes(client *to, kvr_buf *input) {
    const char *text = kvr_buf_string(input);
    require(text[0] != 'H' || kvr_text_starts(kvr_buf_text(input), "HTTP/1.1 200"), text);
    bool is_last = load.chunks == 0 || to->chunks_left == 0;
    if (!ends_with(input, load.chunks == 0 ? "\n\n" : is_last ? "\r\n0\r\n\r\n" : "\n\n\r\n")) {
        return;
    }
    require(strstr(text, load.chunks > 0 ? CHUNK : COMPLETION), "a reply was changed");
    kvr_buf_clear(input);
    delivered++;
    if (is_last) {
        ask(to);
    } else {
        send_chunk(to, "");
    }
}

static void run_for(double seconds) {
    for (double end_s = kvr_now_s() + seconds; kvr_now_s() < end_s;) {
        struct epoll_event events[EVENTS];
        for (int i = 0, count = epoll_wait(poller, events, EVENTS, 10); i < count; i++) {
            static char bytes[1 << 16];
            int fd = events[i].data.fd;
            if (fd == listener) {
                watch(accept4(listener, NULL, NULL, SOCK_CLOEXEC), NULL);
                continue;
            }
            ssize_t size = recv(fd, bytes, sizeof bytes, 0);
            if (size <= 0) {
                require(!sockets[fd].owner, "the proxy closed a client's connection");
                drop(fd);
                continue;
            }
            kvr_buf_add(&sockets[fd].input, bytes, (size_t)size);
            if (sockets[fd].owner) {
                on_reply_bytes(sockets[fd].owner, &sockets[fd].input);
            } else {
                on_request_bytes(fd, &sockets[fd].input);
            }
        }
    }
}

/* ---- Measuring ---- */

typedef struct {
    double all_s;
    double main_s;
} cpu_times;

static cpu_times cpu_of(pid_t pid) {
    char path[320];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    require(threads, "the proxy has gone");
    cpu_times cpu = {0};
    for (const struct dirent *thread; (thread = readdir(threads));) {
        kvr_buf stats = {0};
        snprintf(path, sizeof path, "/proc/%d/task/%s/schedstat", pid, thread->d_name);
        if (thread->d_name[0] != '.' && kvr_buf_read_file(&stats, path, 256, NULL) == KVR_OK) {
            double seconds = strtod(kvr_buf_string(&stats), NULL) / 1e9;
            cpu.all_s += seconds;
            cpu.main_s += strtol(thread->d_name, NULL, 10) == pid ? seconds : 0;
        }
        kvr_buf_free(&stats);
    }
    closedir(threads);
    return cpu;
}

/* Listens on a free port, and puts its address in the environment. */
static int reserve(const char *variable, struct sockaddr_in *address) {
    *address = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    socklen_t size = sizeof *address;
    require(fd >= 0 && bind(fd, (struct sockaddr *)address, size) == 0 &&
                listen(fd, SOMAXCONN) == 0 &&
                getsockname(fd, (struct sockaddr *)address, &size) == 0,
            "cannot listen");
    char text[32];
    snprintf(text, sizeof text, "127.0.0.1:%u", ntohs(address->sin_port));
    setenv(variable, text, 1);
    return fd;
}

static void measure(const char *command) {
    struct sockaddr_in address;
    listener = reserve("ENGINE", &address);
    watch(listener, NULL);
    close(reserve("PROXY", &address));
    char *arguments[] = {"sh", "-c", (char *)command, NULL};
    require(posix_spawnp(&proxy, "sh", NULL, NULL, arguments, environ) == 0, command);
    run_for(1);
    for (int i = 0; i < load.clients; i++) {
        clients[i] = (client){.fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
        watch(clients[i].fd, &clients[i]);
        require(connect(clients[i].fd, (struct sockaddr *)&address, sizeof address) == 0,
                "the proxy does not listen");
        ask(&clients[i]);
    }
    run_for(WARM_S);
    delivered = 0;
    cpu_times before = cpu_of(proxy);
    run_for(MEASURED_S);
    cpu_times after = cpu_of(proxy);
    double count = (double)delivered;
    printf("  %-8s %7.0f a second; %6.2f us each, %5.2f of them on the main thread; %3.0f%% busy\n",
           load.name, count / MEASURED_S, (after.all_s - before.all_s) / count * 1e6,
           (after.main_s - before.main_s) / count * 1e6,
           (after.all_s - before.all_s) / MEASURED_S * 100);
    kill(proxy, SIGKILL);
    waitpid(proxy, NULL, 0);
    proxy = 0;
    for (int fd = 0; fd < MAX_FD; fd++) {
        if (sockets[fd].is_open) {
            drop(fd);
        }
    }
}

int main(int count, const char **arguments) {
    static const char *defaults[] = {"", SERVE " --io-threads 1 2>/dev/null",
                                     SERVE " --io-threads 4 2>/dev/null"};
    static const workload loads[] = {{"chunks", MAX_CLIENTS, 2000}, {"chats", 64, 0}};
    if (count == 1) {
        count = KVR_COUNT(defaults);
        arguments = defaults;
    }
    kvr_descriptors_raise_limit();
    poller = epoll_create1(EPOLL_CLOEXEC);
    for (int i = 1; i < count; i++) {
        printf("%s\n", arguments[i]);
        for (size_t j = 0; j < KVR_COUNT(loads); j++) {
            load = loads[j];
            measure(arguments[i]);
        }
    }
    return 0;
}
