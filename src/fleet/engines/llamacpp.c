/* llama.cpp's server. It gets no trial prompt: in router mode a POST that names a model loads that
 * model, and its /tokenize reads neither `prompt` nor `messages`. */
#include "fleet/engines/traits.h"

static const kvr_series series[] = {
    {"llamacpp:requests_processing", KVR_FIGURE_RUNNING},
    {"llamacpp:requests_deferred", KVR_FIGURE_WAITING},
    {0},
};

const kvr_engine_traits kvr_llamacpp_traits = {
    .name = "llama.cpp",
    .owner = "llamacpp",
    .metrics_path = "/metrics",
    .series = series,
    .metrics_wake_it = true, /* from --sleep-idle-seconds, even if the answer is 501 */
    .events_advice = "llama.cpp has none",
};
