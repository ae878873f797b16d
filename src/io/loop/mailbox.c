#include "io/loop/mailbox.h"

#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/base/list.h"
#include "core/base/timer.h"
#include "io/loop/thread.h"

struct kvr_mailbox {
    _Atomic(kvr_mail *) newest; /* a stack, which the loop takes whole and reverses */
    int bell;
    struct event *rung;
    struct event_base *base;
    bool has_thread;
    pthread_t thread;
};

static void deliver_all(kvr_mailbox *mailbox) {
    kvr_mail *oldest = NULL;
    for (kvr_mail *mail = atomic_exchange(&mailbox->newest, NULL), *next; mail; mail = next) {
        next = mail->next;
        mail->next = oldest;
        oldest = mail;
    }
    for (kvr_mail *next; oldest; oldest = next) {
        next = oldest->next;
        oldest->deliver(oldest);
    }
}

/* Each write to an eventfd is a new edge, so its count need never be read. */
static void on_rung(evutil_socket_t fd, short what, void *mailbox) {
    (void)fd, (void)what;
    deliver_all(mailbox);
}

void kvr_mailbox_post(kvr_mailbox *mailbox, kvr_mail *mail) {
    int bell = mailbox->bell;
    kvr_mail *newest = atomic_load_explicit(&mailbox->newest, memory_order_relaxed);
    do {
        mail->next = newest;
    } while (!atomic_compare_exchange_weak(&mailbox->newest, &newest, mail));
    if (!newest) {
        eventfd_write(bell, 1);
    }
}

kvr_mailbox *kvr_mailbox_new(struct event_base *base) {
    kvr_mailbox *mailbox = calloc(1, sizeof *mailbox);
    if (!mailbox) {
        return NULL;
    }
    mailbox->base = base;
    mailbox->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mailbox->bell >= 0) {
        mailbox->rung =
            event_new(base, mailbox->bell, EV_READ | EV_PERSIST | EV_ET, on_rung, mailbox);
    }
    if (!mailbox->rung || event_add(mailbox->rung, NULL) != 0) {
        kvr_mailbox_free(mailbox);
        return NULL;
    }
    return mailbox;
}

static void *run(void *base) {
    event_base_dispatch(base);
    return NULL;
}

kvr_mailbox *kvr_mailbox_new_thread(const char *name) {
    struct event_base *base = event_base_new();
    kvr_mailbox *mailbox = base ? kvr_mailbox_new(base) : NULL;
    if (mailbox && kvr_thread_start(&mailbox->thread, name, run, base)) {
        mailbox->has_thread = true;
        return mailbox;
    }
    kvr_mailbox_free(mailbox);
    if (base) {
        event_base_free(base);
    }
    return NULL;
}

typedef struct {
    kvr_mail mail;
    void (*function)(void *context);
    void *context;
    sem_t done;
} waited_call;

static void run_call(kvr_mail *mail) {
    waited_call *call = KVR_OWNER(mail, waited_call, mail);
    call->function(call->context);
    sem_post(&call->done);
}

void kvr_mailbox_call(kvr_mailbox *mailbox, void (*function)(void *context), void *context) {
    waited_call call = {.mail.deliver = run_call, .function = function, .context = context};
    sem_init(&call.done, 0, 0);
    kvr_mailbox_post(mailbox, &call.mail);
    if (!mailbox->has_thread) {
        deliver_all(mailbox);
    }
    while (sem_wait(&call.done) != 0) {
    }
    sem_destroy(&call.done);
}

static void break_loop(void *base) {
    event_base_loopbreak(base);
}

void kvr_mailbox_free(kvr_mailbox *mailbox) {
    if (!mailbox) {
        return;
    }
    if (mailbox->has_thread) {
        kvr_mailbox_call(mailbox, break_loop, mailbox->base);
        pthread_join(mailbox->thread, NULL);
    }
    deliver_all(mailbox);
    kvr_event_free(mailbox->rung);
    if (mailbox->bell >= 0) {
        close(mailbox->bell);
    }
    if (mailbox->has_thread) {
        event_base_free(mailbox->base);
    }
    free(mailbox);
}

struct event_base *kvr_mailbox_base(const kvr_mailbox *mailbox) {
    return mailbox->base;
}
