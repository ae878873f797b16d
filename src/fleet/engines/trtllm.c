/* TensorRT-LLM. Its events have vLLM's framing, but no route says where they are. */
#include "fleet/engines/traits.h"

static const kvr_series series[] = {
    {"trtllm_num_requests_running", KVR_FIGURE_RUNNING},
    {"trtllm_num_requests_waiting", KVR_FIGURE_WAITING},
    {0},
};

const kvr_engine_traits kvr_trtllm_traits = {
    .name = "tensorrt-llm",
    .owner = "tensorrt_llm",
    .lists_aliases = true,
    .takes_trial_prompt = true,
    .tokenize_ignores = KVR_PROMPT_REASONING | KVR_PROMPT_TOOL_CHOICE | KVR_PROMPT_EXTRAS,
    .metrics_path = "/prometheus/metrics", /* its /metrics is JSON */
    .series = series,
    .events_advice = "If it publishes them over ZMQ, add events=tcp://HOST:PORT to the worker",
};
