/* session.c: requests that keep their client's own session id, and so carry no tag. A store is
 * attributed to one only while nothing else on that instance could have caused it. */
#include <math.h>
#include <stdlib.h>

#include "core/learn/flight.h"

static const double LATE_STORE_S = 0.1; /* how long after a reply's end its stores may arrive */

/* The requests on one instance that have the same id. */
struct kvr_session {
    uint64_t key;
    uint32_t uses; /* by flights */
    uint32_t open; /* how many of those have not ended */
    kvr_flight *sole;
    double quiet_s;    /* when the last stores of the earlier ones must have arrived */
    bool owes_prefill; /* those may include a prompt */
};

static void mark_ambiguous(kvr_learner *learner, kvr_flight *flight) {
    learner->totals.ambiguous++;
    kvr_digest_want_tokens(flight->lesson.digest);
    if (flight->session->sole == flight) {
        flight->session->sole = NULL;
    }
}

bool kvr_session_join(kvr_learner *learner, kvr_flight *flight) {
    uint64_t key = kvr_hash_pair(flight->instance_id, flight->lesson.digest->session);
    kvr_session *group = kvr_table_get(&learner->sessions, key);
    if (!group) {
        group = malloc(sizeof *group);
        if (!group || !kvr_table_put(&learner->sessions, key, group)) {
            free(group);
            return false;
        }
        *group = (kvr_session){.key = key, .quiet_s = -INFINITY};
    }
    flight->session = group;
    if (group->sole && !group->sole->prefilled) {
        mark_ambiguous(learner, group->sole);
    }
    bool alone = group->open == 0 && (flight->sent_s >= group->quiet_s || !group->owes_prefill);
    group->sole = alone ? flight : NULL;
    group->uses++;
    group->open++;
    if (!alone) {
        mark_ambiguous(learner, flight);
    }
    return true;
}

void kvr_session_leave(kvr_learner *learner, kvr_flight *flight) {
    kvr_session *group = flight->session;
    group->sole = group->sole == flight ? NULL : group->sole;
    if (--group->uses == 0) {
        kvr_table_delete(&learner->sessions, group->key);
        free(group);
    }
}

void kvr_session_note_end(const kvr_flight *flight) {
    kvr_session *group = flight->session;
    bool was_quiet = flight->last_s >= group->quiet_s;
    group->owes_prefill = !flight->begun || (group->owes_prefill && !was_quiet);
    group->quiet_s = flight->last_s + LATE_STORE_S;
    group->open--;
}

kvr_session *kvr_session_find(const kvr_learner *learner, uint64_t instance_id, kvr_text id) {
    return kvr_table_get(&learner->sessions, kvr_hash_pair(instance_id, kvr_session_hash(id)));
}

kvr_flight *kvr_session_attribute(kvr_learner *learner, kvr_session *group,
                                  const kvr_event *store) {
    kvr_flight *flight = group->sole;
    double now_s = kvr_router_now(learner->router);
    if (!flight || (flight->ended && now_s > flight->last_s + LATE_STORE_S)) {
        return NULL;
    }
    if (!store) {
        return flight;
    }
    /* One block so soon may end the reply before. One that does not follow on is a stranger's, and
     * so may the earlier ones have been. */
    bool doubtful = flight->begun ? !store->has_parent || store->parent != flight->last_hash
                                  : store->hash_count == 1 && now_s < group->quiet_s;
    if (doubtful && flight->begun && !flight->lesson.digest->taught) {
        kvr_prompts_forget(&learner->prompts, kvr_flight_prompt(learner, flight));
    }
    if (doubtful) {
        mark_ambiguous(learner, flight);
    }
    return doubtful ? NULL : flight;
}
