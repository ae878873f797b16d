/* OpenSSL reads the socket itself, but writes through the connection's backlog. So a write never
 * has to be repeated, and a read never waits for the socket to be writable. */
#include "io/net/conn_tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/status.h"
#include "core/base/timer.h"

enum { RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH, BYTES_PER_TURN = 256 << 10 };

struct kvr_conn_tls {
    SSL *session;
    struct event *deadline; /* of the handshake */
    kvr_buf early;          /* output that waits for the handshake */
    bool is_late;
    bool ended;
    int end_errno;
    const char *failure;
};

static const char SPOKE_HTTP[] = "the client spoke plain HTTP; use https://";

static BIO_METHOD *output_method;

static int write_output(BIO *output, const char *bytes, int size) {
    kvr_conn_write_wire(BIO_get_data(output), &(kvr_text){bytes, (size_t)size}, 1);
    return size;
}

static long control_output(BIO *output, int command, long number, void *pointer) {
    (void)output, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static void make_output_method(void) {
    output_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "kvr_conn");
    if (output_method) {
        BIO_meth_set_write(output_method, write_output);
        BIO_meth_set_ctrl(output_method, control_output);
    }
}

static void end(struct kvr_conn_tls *tls, int cause, const char *failure) {
    tls->ended = true;
    tls->end_errno = cause;
    tls->failure = failure;
}

static const char *protocol_failure(const SSL *session) {
    long verdict = SSL_get_verify_result(session);
    int reason = ERR_GET_REASON(ERR_peek_error());
    const char *words = kvr_tls_take_error();
    if (verdict != X509_V_OK) {
        return X509_verify_cert_error_string(verdict);
    }
    switch (reason) {
    case SSL_R_HTTP_REQUEST:
        return SPOKE_HTTP;
    case SSL_R_WRONG_VERSION_NUMBER:
        return "the peer does not speak TLS";
    case SSL_R_NO_APPLICATION_PROTOCOL:
        return "the client offered no protocol (ALPN) that this port speaks";
    default:
        return words;
    }
}

/* Records why a call to OpenSSL brought nothing, unless it only has to wait. */
static void note_stop(kvr_conn *conn, int result) {
    struct kvr_conn_tls *tls = conn->tls;
    int cause = errno;
    int error = SSL_get_error(tls->session, result);
    if (error == SSL_ERROR_SSL) {
        end(tls, EPROTO, protocol_failure(tls->session));
    } else if (error != SSL_ERROR_WANT_READ) {
        cause = error == SSL_ERROR_SYSCALL ? cause : 0;
        end(tls, cause, cause ? strerror(cause) : "the peer closed the connection");
        ERR_clear_error();
    }
}

static void shake_hands(kvr_conn *conn) {
    struct kvr_conn_tls *tls = conn->tls;
    ERR_clear_error();
    errno = 0;
    int result = SSL_do_handshake(tls->session);
    if (result != 1) {
        note_stop(conn, result);
        if (tls->is_late && !tls->ended) {
            end(tls, ETIMEDOUT, "it did not finish in time");
        }
        return;
    }
    conn->handshaking = false;
    event_free(tls->deadline);
    tls->deadline = NULL;
    kvr_text early = kvr_buf_text(&tls->early);
    kvr_conn_tls_write(conn, &early, 1, false);
    kvr_buf_free(&tls->early);
}

/* The owner's next read takes one more step, since this process may be the one that was late. */
static void on_deadline(int fd, short what, void *context) {
    (void)fd, (void)what;
    kvr_conn *conn = context;
    conn->tls->is_late = true;
    event_active(conn->readable, EV_READ, 0);
}

/* Takes `session` over. */
static bool start(kvr_conn *conn, SSL *session, double patience_s) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_output_method);
    conn->tls = session && output_method ? calloc(1, sizeof *conn->tls) : NULL;
    if (!conn->tls) {
        SSL_free(session);
        return false;
    }
    BIO *input = BIO_new_socket(conn->fd, BIO_NOCLOSE);
    BIO *output = BIO_new(output_method);
    SSL_set_bio(session, input, output);
    conn->handshaking = true;
    conn->tls->session = session;
    conn->tls->deadline = evtimer_new(event_get_base(conn->readable), on_deadline, conn);
    if (!input || !output || !conn->tls->deadline) {
        return false;
    }
    BIO_set_data(output, conn);
    BIO_set_init(output, 1);
    kvr_timer_set(conn->tls->deadline, patience_s);
    return true;
}

bool kvr_conn_accept_tls(kvr_conn *conn, kvr_certificate *certificate, const char *alpn,
                         double patience_s) {
    return start(conn, kvr_tls_server_session(certificate, alpn), patience_s);
}

bool kvr_conn_connect_tls(kvr_conn *conn, const char *host, const char *ca_file, double patience_s,
                          kvr_error *error) {
    kvr_error_set(error, "out of memory");
    if (!start(conn, kvr_tls_client_session(host, ca_file, error), patience_s)) {
        return false;
    }
    event_active(conn->readable, EV_READ, 0); /* a client speaks first, from its first read */
    return true;
}

void kvr_conn_tls_free(kvr_conn *conn) {
    if (conn->tls) {
        SSL_free(conn->tls->session);
        kvr_event_free(conn->tls->deadline);
        kvr_buf_free(&conn->tls->early);
        free(conn->tls);
        conn->tls = NULL;
    }
}

bool kvr_conn_fall_back_to_plain(kvr_conn *conn) {
    if (conn->tls->failure != SPOKE_HTTP) {
        return false;
    }
    kvr_conn_tls_free(conn);
    conn->handshaking = false;
    return true;
}

int kvr_conn_shake_hands(kvr_conn *conn) {
    struct kvr_conn_tls *tls = conn->tls;
    if (!tls->ended) {
        shake_hands(conn);
    }
    if (!conn->handshaking && SSL_has_pending(tls->session)) {
        event_active(conn->readable, EV_READ, 0);
    }
    errno = tls->end_errno;
    return tls->ended ? -1 : 0;
}

static void write_record(kvr_conn *conn, kvr_text record) {
    struct kvr_conn_tls *tls = conn->tls;
    if (conn->handshaking) {
        kvr_buf_add(&tls->early, record.data, record.size);
    }
    if (conn->handshaking ? tls->early.failed
                          : SSL_write(tls->session, record.data, (int)record.size) <= 0) {
        ERR_clear_error();
        kvr_conn_break(conn);
    }
}

/* Small parts share a record, as each record costs a system call and the peer a read. */
size_t kvr_conn_tls_write(kvr_conn *conn, const kvr_text *parts, size_t count, bool may_stop) {
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        left += parts[i].size;
    }
    size_t taken = 0;
    size_t offset = 0; /* in `*parts` */
    while (left > 0 && !conn->broken &&
           !(may_stop && (kvr_conn_is_behind(conn) || taken >= BYTES_PER_TURN))) {
        char joined[RECORD_BYTES];
        kvr_text record = {joined, KVR_MIN(left, sizeof joined)};
        for (size_t filled = 0, size; filled < record.size; filled += size, offset += size) {
            for (; offset == parts->size; offset = 0) {
                parts++;
            }
            size = KVR_MIN(parts->size - offset, record.size - filled);
            if (size == record.size) {
                record.data = parts->data + offset;
            } else {
                memcpy(joined + filled, parts->data + offset, size);
            }
        }
        write_record(conn, record);
        taken += record.size;
        left -= record.size;
    }
    return taken;
}

ssize_t kvr_conn_tls_read(kvr_conn *conn, char *room, size_t size) {
    struct kvr_conn_tls *tls = conn->tls;
    if (conn->handshaking && !tls->ended) {
        shake_hands(conn);
    }
    size_t done = 0;
    for (bool more = !conn->handshaking && !tls->ended; more;) {
        size_t count = 0;
        errno = 0;
        more = SSL_read_ex(tls->session, room + done, size - done, &count) == 1;
        if (!more) {
            note_stop(conn, 0);
        }
        done += count;
        more = more && done < size && SSL_has_pending(tls->session);
    }
    if (tls->ended && done == 0) {
        errno = tls->end_errno;
        return -1;
    }
    /* The socket will not tell of what OpenSSL has already taken from it. */
    if (tls->ended || (done == size && SSL_has_pending(tls->session))) {
        event_active(conn->readable, EV_READ, 0);
    }
    return (ssize_t)done;
}

size_t kvr_conn_tls_unread(const kvr_conn *conn) {
    const SSL *session = conn->tls->session;
    return (size_t)KVR_MAX(SSL_pending(session), SSL_has_pending(session)) + conn->tls->ended;
}

const char *kvr_conn_tls_failure(const kvr_conn *conn) {
    return conn->tls->failure;
}

void kvr_conn_tls_shutdown(kvr_conn *conn) {
    if (!conn->handshaking && conn->tls->end_errno == 0) {
        SSL_shutdown(conn->tls->session);
        ERR_clear_error();
    }
}
