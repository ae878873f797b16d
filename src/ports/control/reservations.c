/* Reporting the first output, and releasing the load that POST /route booked. */
#include <math.h>

#include "core/base/text.h"
#include "ports/control/handlers.h"

static int answer(kvr_control_call *call, bool found) {
    if (!found) {
        return kvr_refuse(call, 404,
                          "no such reservation_id: it was released, it expired, its worker left, "
                          "or another replica made it");
    }
    return kvr_accept(call, 200);
}

int kvr_serve_prefill_complete(kvr_control_call *call) {
    uint64_t id;
    return answer(call, kvr_decision_id_parse(call->id, &id) &&
                            kvr_router_prefill_complete(call->control->router, id) == KVR_OK);
}

static int read_outcome(kvr_control_call *call, kvr_outcome *outcome) {
    kvr_json json;
    kvr_json_start(&json, call->request->body);
    kvr_json_object(&json);
    for (kvr_text name; kvr_json_given_member(&json, &name);) {
        if (kvr_text_is(name, "ok")) {
            outcome->ok = kvr_json_bool(&json);
        } else if (kvr_text_is(name, "cached_tokens")) {
            outcome->cached_tokens = kvr_json_u32(&json);
        } else if (kvr_text_is(name, "output_tokens")) {
            outcome->output_tokens = kvr_json_u32(&json);
        } else {
            kvr_json_skip(&json);
        }
    }
    return kvr_finish_body(call, &json);
}

int kvr_serve_release(kvr_control_call *call) {
    kvr_outcome outcome = {.ok = true, .cached_tokens = NAN, .output_tokens = NAN};
    int refusal = call->request->body.size > 0 ? read_outcome(call, &outcome) : 0;
    if (refusal) {
        return refusal;
    }
    uint64_t id;
    return answer(call, kvr_decision_id_parse(call->id, &id) &&
                            kvr_router_finish(call->control->router, id, &outcome) == KVR_OK);
}
