/* list.h: a doubly linked list whose links live inside its items. Zeroed, it is empty. */
#ifndef KVR_CORE_BASE_LIST_H
#define KVR_CORE_BASE_LIST_H

#include <stddef.h>

typedef struct kvr_link {
    struct kvr_link *previous;
    struct kvr_link *next;
} kvr_link;

typedef struct {
    kvr_link *first;
    kvr_link *last;
} kvr_list;

/* The `type` whose field `member` is `link`, which must not be NULL. */
#define KVR_OWNER(link, type, member) ((type *)(void *)((char *)(link)-offsetof(type, member)))

static inline void kvr_list_append(kvr_list *list, kvr_link *link) {
    *link = (kvr_link){.previous = list->last};
    *(list->last ? &list->last->next : &list->first) = link;
    list->last = link;
}

/* With NULL for `after`, it becomes the first. */
static inline void kvr_list_insert_after(kvr_list *list, kvr_link *after, kvr_link *link) {
    *link = (kvr_link){after, after ? after->next : list->first};
    *(link->next ? &link->next->previous : &list->last) = link;
    *(after ? &after->next : &list->first) = link;
}

static inline void kvr_list_remove(kvr_list *list, kvr_link *link) {
    *(list->first == link ? &list->first : &link->previous->next) = link->next;
    *(list->last == link ? &list->last : &link->next->previous) = link->previous;
}

#endif
