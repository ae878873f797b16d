/* decisions.h: the most recent routing decisions, with their candidates. There is room for 32
 * candidates a decision, so in a larger fleet the older decisions keep only the chosen one. */
#ifndef KVR_FLEET_DECISIONS_H
#define KVR_FLEET_DECISIONS_H

#include "core/base/array.h"
#include "core/base/buf.h"

enum { KVR_DECISION_ID_BYTES = 17 }; /* 16 hex digits and a terminator */

typedef struct kvr_decisions kvr_decisions;

/* It holds no salt, token or prompt text. Names are cut to fit. */
typedef struct {
    uint64_t id;
    double time_s;   /* on the clock that kvr_decisions_add was given */
    const char *via; /* static text: "route", or the proxied path */
    char model[96];
    char lora_name[64];
    char policy_version[24];
    char refusal[96]; /* empty unless the policy refused */
    uint32_t prompt_tokens;
    uint32_t common_tokens;
    uint32_t candidate_count;            /* at the time */
    uint32_t chosen;                     /* a position in `candidates`; past its end on a refusal */
    KVR_ARRAY(kvr_candidate) candidates; /* their pointers are stale: read only the numbers */

    /* The proxy fills these in as it learns them. */
    const char *blind;       /* NULL, or static text: why the request had no tokens */
    int status;              /* of the reply; 0 while unknown */
    double delivered_tokens; /* cached, as the engine reported; NaN while unknown */
    double ttft_s;           /* NaN while unknown */
} kvr_record;

/* Keeps `count` decisions; 0 is 1,024. Ids count up from `first_id`. Make it random, so that
 * replicas and restarts share none. */
kvr_decisions *kvr_decisions_new(uint64_t first_id, size_t count);
void kvr_decisions_free(kvr_decisions *log);

/* Records a decision or a refusal, and drops the oldest to make room. Never NULL: if memory ran
 * out, the record has no candidates. It lasts until the next call, so keep its id instead. */
kvr_record *kvr_decisions_add(kvr_decisions *log, const char *via, double now_s,
                              const kvr_request *request, const kvr_decision *decision);

/* NULL once it has been dropped. */
kvr_record *kvr_decisions_find(kvr_decisions *log, uint64_t id);

/* The newest is 0 back. NULL past the oldest. */
kvr_record *kvr_decisions_recent(kvr_decisions *log, size_t back);

/* The id as GET /decisions/{id} takes it. */
void kvr_decision_id_format(uint64_t id, char text[KVR_DECISION_ID_BYTES]);
bool kvr_decision_id_parse(kvr_text text, uint64_t *id);

#endif
