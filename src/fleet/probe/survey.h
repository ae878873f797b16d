/* survey.h: one round of questions to an engine, which ends in its facts. */
#ifndef KVR_FLEET_PROBE_SURVEY_H
#define KVR_FLEET_PROBE_SURVEY_H

#include "fleet/engines/traits.h"
#include "io/http/client.h"

/* Set the first five fields and zero the rest. It can be started again and again. Free its client
 * before kvr_survey_free. */
typedef struct {
    kvr_http_client *client;
    const char *host;
    const kvr_buf *authorization;
    void (*done)(void *context, bool ok);
    void *context;

    kvr_facts facts;   /* after a success, for the caller to move away */
    bool unauthorized; /* the engine wants a key, or another key */
    kvr_error error;   /* why it failed; after a success, empty or a reply that made no sense */

    const kvr_facts *earlier;
    int step;
    kvr_engine_kind tried_kind; /* the engine whose routes it is asking */
    size_t route;               /* and which of them */
    kvr_buf headers;
    kvr_buf body;
} kvr_survey;

/* With `earlier` facts of the same process, it asks only about what can change. Those must last
 * until `done`, which may run before this returns. */
void kvr_survey_start(kvr_survey *survey, const kvr_facts *earlier);

void kvr_survey_free(kvr_survey *survey);

#endif
