/* transfer.c: saving and restoring, at once or in steps.
 *
 * A saved worker is this version (4 bytes), a count of other ranks that its stream fed (4), its own
 * rank, and then each of the others after its number (4). index/saved.h has the form of a rank. */
#include <stdlib.h>

#include "core/base/status.h"
#include "core/index/restore.h"
#include "core/index/save.h"
#include "core/learn/save.h"
#include "core/router/roster.h"
#include "core/router/worker.h"

enum { SAVE_VERSION = 1, PIECE_BYTES = 32 << 10 };

/* ---- Saving ---- */

struct kvr_saving {
    kvr_learned_saver learned; /* if there are no ranks */
    kvr_buf piece;             /* a copy, as events between steps add to a saver's output */
    size_t count;
    size_t done;
    kvr_rank_saver ranks[];
};

kvr_saving *kvr_saving_new(kvr_worker *worker) {
    kvr_saving *saving =
        calloc(1, sizeof *saving + (1 + worker->feeds.count) * sizeof *saving->ranks);
    if (!saving) {
        return NULL;
    }
    saving->count = 1;
    for (size_t i = 0; i < worker->feeds.count; i++) {
        const kvr_worker *fed = kvr_roster_sibling(worker, worker->feeds.items[i]);
        if (fed) {
            kvr_rank_saver *saver = &saving->ranks[saving->count++];
            kvr_put_uint(&saver->out, fed->view.dp_rank, 4);
            kvr_rank_saver_begin(saver, fed->rank);
        }
    }
    kvr_put_uint(&saving->ranks[0].out, SAVE_VERSION, 4);
    kvr_put_uint(&saving->ranks[0].out, saving->count - 1, 4);
    kvr_rank_saver_begin(&saving->ranks[0], worker->rank);
    return saving;
}

kvr_saving *kvr_saving_new_learned(kvr_router *router) {
    kvr_saving *saving = calloc(1, sizeof *saving);
    if (saving) {
        kvr_learned_saver_begin(&saving->learned, router->learner);
    }
    return saving;
}

kvr_status kvr_saving_next(kvr_saving *saving, kvr_text *piece, bool *more) {
    kvr_buf *out = &saving->learned.out;
    *more = false;
    if (saving->count == 0) {
        *more = kvr_learned_saver_step(&saving->learned);
    } else if (saving->done < saving->count) {
        kvr_rank_saver *saver = &saving->ranks[saving->done];
        out = &saver->out;
        saving->done += !kvr_rank_saver_step(saver);
        *more = saving->done < saving->count;
    }
    saving->piece.size = 0;
    saving->piece.failed |= out->failed;
    kvr_buf_add(&saving->piece, out->data, out->size);
    out->size = 0;
    *piece = kvr_buf_text(&saving->piece);
    *more &= !saving->piece.failed;
    return saving->piece.failed ? KVR_ENOMEM : KVR_OK;
}

void kvr_saving_free(kvr_saving *saving) {
    if (saving) {
        kvr_learned_saver_free(&saving->learned);
        kvr_buf_free(&saving->piece);
    }
    for (size_t i = 0; saving && i < saving->count; i++) {
        kvr_rank_saver_free(&saving->ranks[i]);
    }
    free(saving);
}

kvr_status kvr_worker_save(kvr_worker *worker, kvr_write_fn write, void *context) {
    kvr_saving *saving = kvr_saving_new(worker);
    kvr_status status = saving ? KVR_OK : KVR_ENOMEM;
    kvr_buf piece = {0};
    for (bool more = true; more && status == KVR_OK;) {
        kvr_text part;
        status = kvr_saving_next(saving, &part, &more);
        kvr_buf_add(&piece, part.data, part.size);
        if (status != KVR_OK || piece.failed) {
            status = KVR_ENOMEM;
        } else if (piece.size >= PIECE_BYTES || !more) {
            status = write(context, piece.data, piece.size) ? KVR_OK : KVR_EIO;
            piece.size = 0;
        }
    }
    kvr_buf_free(&piece);
    kvr_saving_free(saving);
    return status;
}

/* ---- Restoring ---- */

typedef struct {
    uint32_t dp_rank;
    kvr_rank *rank;
} spare_rank;

struct kvr_restoring {
    kvr_index *index;
    kvr_reader in;
    double age_s;
    uint32_t version;
    uint32_t others; /* that have not been begun */
    kvr_status status;
    KVR_ARRAY(spare_rank) spares;
    kvr_rank_reader reader;     /* of the last of them; zeroed at the end */
    kvr_learned_reader learned; /* in their place */
};

static void begin_rank(kvr_restoring *restoring, kvr_model_tree *model_tree, uint32_t dp_rank) {
    kvr_rank *rank = KVR_RESERVE(restoring->spares, restoring->spares.count + 1)
                         ? kvr_rank_new(restoring->index, model_tree, NULL)
                         : NULL;
    if (!rank) {
        restoring->status = KVR_ENOMEM;
        return;
    }
    restoring->spares.items[restoring->spares.count++] = (spare_rank){dp_rank, rank};
    kvr_rank_reader_begin(&restoring->reader, rank, &restoring->in, restoring->age_s);
}

kvr_restoring *kvr_restoring_new(kvr_worker *worker, kvr_text saved, double age_s) {
    kvr_restoring *restoring = malloc(sizeof *restoring);
    if (!restoring) {
        return NULL;
    }
    *restoring = (kvr_restoring){worker->router->index, {.rest = saved}, .age_s = age_s};
    restoring->version = kvr_read_u32(&restoring->in, 4);
    restoring->others = kvr_read_u32(&restoring->in, 4);
    if (restoring->version == SAVE_VERSION) {
        begin_rank(restoring, worker->rank->model_tree, worker->view.dp_rank);
    }
    return restoring;
}

kvr_restoring *kvr_restoring_new_learned(kvr_router *router, kvr_text saved) {
    kvr_restoring *restoring = malloc(sizeof *restoring);
    if (restoring) {
        *restoring = (kvr_restoring){router->index, .in.rest = saved};
        kvr_learned_reader_begin(&restoring->learned, router->learner, &restoring->in);
    }
    return restoring;
}

bool kvr_restoring_step(kvr_restoring *restoring) {
    if (restoring->learned.learner) {
        return kvr_learned_reader_step(&restoring->learned);
    }
    kvr_rank_reader *reader = &restoring->reader;
    if (!reader->rank || kvr_rank_reader_step(reader)) {
        return reader->rank != NULL;
    }
    kvr_model_tree *model_tree = reader->rank->model_tree;
    restoring->status = reader->status;
    kvr_rank_reader_free(reader);
    if (restoring->status == KVR_OK && restoring->others > 0) {
        restoring->others--;
        begin_rank(restoring, model_tree, kvr_read_u32(&restoring->in, 4));
    } else if (restoring->status == KVR_OK && restoring->in.rest.size > 0) {
        restoring->status = KVR_EINVAL;
    }
    return reader->rank != NULL;
}

static kvr_status hand_over(kvr_restoring *restoring, kvr_worker *worker) {
    while (kvr_restoring_step(restoring)) {
    }
    for (size_t i = 0; restoring->status == KVR_OK && i < restoring->spares.count; i++) {
        const spare_rank *spare = &restoring->spares.items[i];
        kvr_worker *fed = kvr_roster_feed(worker, spare->dp_rank);
        if (!fed) {
            return KVR_ENOMEM;
        }
        kvr_worker_void_guesses(fed);
        kvr_rank_take_over(fed->rank, spare->rank);
    }
    return restoring->status;
}

static kvr_status explain(kvr_error *error, kvr_status status, const char *what) {
    if (status == KVR_OK) {
        return KVR_OK;
    }
    return status == KVR_ENOMEM
               ? kvr_fail(error, status, "out of memory")
               : kvr_fail(error, status, "%s %s", what,
                          status == KVR_EINVAL ? "is damaged" : "exceeds the index's memory limit");
}

kvr_status kvr_restoring_finish(kvr_restoring *restoring, kvr_worker *worker, kvr_error *error) {
    if (!worker || (restoring && restoring->learned.learner)) {
        while (restoring && kvr_restoring_step(restoring)) {
        }
        return explain(error, restoring ? restoring->learned.status : KVR_ENOMEM,
                       "the record of learned prompts");
    }
    kvr_worker_restart(worker);
    if (restoring && restoring->version != SAVE_VERSION) {
        return kvr_fail(error, KVR_EINVAL,
                        "the saved worker has format %u, and this release reads format %d",
                        restoring->version, SAVE_VERSION);
    }
    kvr_status status = restoring ? hand_over(restoring, worker) : KVR_ENOMEM;
    if (status != KVR_OK) {
        kvr_worker_restart(worker);
    }
    return explain(error, status, "the saved worker");
}

void kvr_restoring_free(kvr_restoring *restoring) {
    if (!restoring) {
        return;
    }
    kvr_rank_reader_free(&restoring->reader);
    kvr_learned_reader_free(&restoring->learned);
    for (size_t i = 0; i < restoring->spares.count; i++) {
        kvr_index_remove_rank(restoring->index, restoring->spares.items[i].rank);
    }
    free(restoring->spares.items);
    free(restoring);
}

kvr_status kvr_worker_restore(kvr_worker *worker, const void *data, size_t size, double age_s,
                              kvr_error *error) {
    kvr_restoring *restoring = kvr_restoring_new(worker, (kvr_text){data, size}, age_s);
    kvr_status status = kvr_restoring_finish(restoring, worker, error);
    kvr_restoring_free(restoring);
    return status;
}
