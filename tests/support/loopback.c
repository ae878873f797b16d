#include "support/loopback.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "io/net/conn.h"

static void do_nothing(int fd, short what, void *context) {
    (void)fd, (void)what, (void)context;
}

void loop_turn(struct event_base *base) {
    struct timeval delay = kvr_timeval(0.001);
    struct event *timer = evtimer_new(base, do_nothing, NULL);
    evtimer_add(timer, &delay);
    event_base_loop(base, EVLOOP_ONCE);
    event_free(timer);
}

static struct sockaddr_in place_of(uint16_t port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

int loopback_listen(uint16_t *port) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in place = place_of(0);
    socklen_t size = sizeof place;
    kvr_socket_tune(fd);
    assert_int_equal(bind(fd, (struct sockaddr *)&place, size), 0);
    assert_int_equal(listen(fd, SOMAXCONN), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&place, &size), 0);
    *port = ntohs(place.sin_port);
    return fd;
}

int loopback_connect(uint16_t port) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in place = place_of(port);
    kvr_socket_tune(fd);
    assert_int_equal(connect(fd, (struct sockaddr *)&place, sizeof place), 0);
    assert_int_equal(fcntl(fd, F_SETFL, O_NONBLOCK), 0);
    return fd;
}

int loopback_accept(struct event_base *base, int listener) {
    int fd;
    RUN_UNTIL(base, (fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0);
    return fd;
}

/* Returns true when nothing is left. */
static bool send_some(int fd, kvr_text *rest) {
    ssize_t sent = send(fd, rest->data, rest->size, MSG_NOSIGNAL);
    if (sent > 0) {
        *rest = (kvr_text){rest->data + sent, rest->size - (size_t)sent};
    }
    return rest->size == 0;
}

void loopback_send(struct event_base *base, int fd, const char *bytes) {
    kvr_text rest = {bytes, strlen(bytes)};
    RUN_UNTIL(base, send_some(fd, &rest));
    loop_turn(base);
}

bool loopback_read(int fd, kvr_buf *into) {
    char bytes[1 << 16];
    ssize_t count;
    while ((count = recv(fd, bytes, sizeof bytes, 0)) > 0) {
        kvr_buf_add(into, bytes, (size_t)count);
    }
    errno = count == 0 ? 0 : errno;
    return errno == EAGAIN;
}

static bool has_come(int fd, kvr_buf *into, const char *wanted) {
    bool is_open = loopback_read(fd, into);
    bool found = wanted ? strstr(kvr_buf_string(into), wanted) != NULL : !is_open;
    if (!found && !is_open) {
        fail_msg("closed before '%s', after '%.400s'", wanted, kvr_buf_string(into));
    }
    return found;
}

void loopback_expect(struct event_base *base, int fd, kvr_buf *into, const char *wanted) {
    RUN_UNTIL(base, has_come(fd, into, wanted));
}
