/* record.h: what happened to one client request, from its arrival to its end. It holds no salt,
 * key, token or prompt text. GET /decisions, the access log, the metrics and the trace read it. */
#ifndef KVR_DISPATCH_RECORD_H
#define KVR_DISPATCH_RECORD_H

#include "core/base/array.h"
#include "core/base/buf.h"
#include "core/base/list.h"

enum {
    KVR_DECISION_ID_BYTES = 17,   /* 16 hex digits and a terminator */
    KVR_RECORD_TEXT_BYTES = 1024, /* a longer text is cut */
};

typedef enum {
    KVR_RECORD_CLIENT_ID,  /* the client's x-request-id */
    KVR_RECORD_TENANT,     /* from its key, or from the policy */
    KVR_RECORD_MODEL,      /* as the request names it, after any alias */
    KVR_RECORD_BASE_MODEL, /* of the workers that serve it */
    KVR_RECORD_ADAPTER,
    KVR_RECORD_REFUSAL, /* the policy's reason, if the policy refused */
    KVR_RECORD_ERROR,   /* the message of kvroute's own error reply, unless it quotes the body */
    KVR_RECORD_TEXT_COUNT
} kvr_record_text;

/* One try at one worker. A pair's two legs are two tries. Times count from the request's arrival,
 * and are NaN while unknown. */
typedef struct {
    const char *phase;   /* static: "prefill" or "decode" in a pair, and else NULL */
    const char *outcome; /* static, such as "ok" or "unanswered"; NULL while it runs */
    int status;          /* the engine's; 0 if it gave none */
    double started_s;
    double ended_s;
    bool has_worker; /* false if the policy refused every candidate */
    uint32_t worker_name;
    kvr_candidate chosen; /* its pointers are stale: read only the numbers */
    double best_tokens;   /* the most that any candidate had cached, guesses included */
    uint32_t common_tokens;
    uint32_t candidate_count;
    uint64_t first_candidate; /* for kvr_decisions_candidate */
    char policy_version[24];
} kvr_record_try;

typedef struct {
    /* The request's owner sets these as it learns them. Unknown numbers are NaN. */
    int status;               /* of the reply to the client; 0 while there is none */
    const char *code;         /* NULL, or static: the code of kvroute's own error reply */
    const char *token_source; /* NULL, or static: what placed it, such as "learned" */
    const char *blind;        /* NULL, or static: why it had no tokens */
    bool stream;
    double priority;
    double tokenize_s;       /* how long it waited for tokens; starts at 0 */
    double ttft_s;           /* from its arrival to its first output */
    double input_tokens;     /* the prompt's length, as the engine reported it */
    double delivered_tokens; /* cached, as the engine reported or its events showed */
    double output_tokens;
    uint64_t output_pieces; /* of a stream: the best count of its tokens, without usage */

    /* The functions below and in decisions.h set the rest. */
    uint64_t id;
    const char *via;     /* static: "route", or the request's path */
    const char *result;  /* static, such as "ok"; NULL until it ends */
    double arrived_s;    /* on kvr_now_s's clock */
    double held_since_s; /* likewise; NaN unless it is in the queue now */
    double queue_s;
    double latency_s;
    uint32_t prompt_tokens; /* as the policy saw it, so perhaps an estimate */
    KVR_ARRAY(kvr_record_try) tries;
    uint32_t texts[KVR_RECORD_TEXT_COUNT]; /* each 0, or one more than its offset in `storage` */
    kvr_buf storage;
    kvr_buf trace_line;
    bool was_held;
    kvr_link link;
} kvr_record;

/* Copies the text. An empty one is absent. */
void kvr_record_set(kvr_record *record, kvr_record_text which, kvr_text text);

/* Keeps a copy of any text, and returns what `texts` or `worker_name` holds for it. */
uint32_t kvr_record_keep(kvr_record *record, kvr_text text);

/* NULL if absent. It lasts until the record's next change. */
const char *kvr_record_get(const kvr_record *record, kvr_record_text which);

/* The request has entered the queue. Its next try, or its end, stops that clock. Repeating the call
 * is harmless. */
void kvr_record_hold(kvr_record *record, double now_s);

/* `index` is from kvr_decisions_add_try. `outcome` is static. */
void kvr_record_end_try(kvr_record *record, size_t index, const char *outcome, int status,
                        double now_s);

/* Whether it is a call of POST /route, which ends before the request that it placed begins. */
bool kvr_record_is_route(const kvr_record *record);

/* The prompt's length: as the engine reported it, or else as the policy saw it, or else NaN. */
double kvr_record_prompt_tokens(const kvr_record *record);

/* Whether kvroute itself turned the ended request away: for its policy, its key, its body or the
 * like. */
bool kvr_record_was_refused(const kvr_record *record);

/* Why kvroute itself answered: the policy's reason, or else the error's code, or else NULL. */
const char *kvr_record_reason(const kvr_record *record);

/* How many tries had a worker. */
size_t kvr_record_sent_tries(const kvr_record *record);

/* The name that the try's worker had then, or NULL. */
const char *kvr_record_worker(const kvr_record *record, const kvr_record_try *attempt);

/* The last try that had a worker, among the prefill legs or among the others. NULL if none. */
const kvr_record_try *kvr_record_last_try(const kvr_record *record, bool is_prefill);

/* The id as GET /decisions/{id} takes it. */
void kvr_decision_id_format(uint64_t id, char text[KVR_DECISION_ID_BYTES]);
bool kvr_decision_id_parse(kvr_text text, uint64_t *id);

#endif
