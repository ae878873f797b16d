/* mailbox.h: messages from any thread to one event loop, and threads that run such loops. */
#ifndef KVR_IO_LOOP_MAILBOX_H
#define KVR_IO_LOOP_MAILBOX_H

#include "kvroute.h"

struct event_base;
typedef struct kvr_mailbox kvr_mailbox;

/* Lives inside a larger struct. `deliver` may free it, or post it again. */
typedef struct kvr_mail {
    struct kvr_mail *next;
    void (*deliver)(struct kvr_mail *mail);
} kvr_mail;

/* For a loop that the caller runs. NULL if memory or descriptors ran out. */
kvr_mailbox *kvr_mailbox_new(struct event_base *base);

/* With a new loop, on a new thread of that name. NULL if resources ran out. */
kvr_mailbox *kvr_mailbox_new_thread(const char *name);

/* Delivers what is waiting, and ends any thread of its own. Accepts NULL. */
void kvr_mailbox_free(kvr_mailbox *mailbox);

struct event_base *kvr_mailbox_base(const kvr_mailbox *mailbox);

/* Never blocks or fails. One thread's mail is delivered in the order that it was posted. */
void kvr_mailbox_post(kvr_mailbox *mailbox, kvr_mail *mail);

/* Runs `function` on the mailbox's thread, after the mail before it, and waits for it. It is for
 * starting and stopping. Without a thread of its own, the mailbox must be the caller's. */
void kvr_mailbox_call(kvr_mailbox *mailbox, void (*function)(void *context), void *context);

#endif
