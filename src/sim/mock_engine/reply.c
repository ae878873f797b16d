#include "sim/mock_engine/reply.h"

#include <inttypes.h>

#include "io/json/writer.h"
#include "sim/mock_engine/words.h"

static bool is_last(const kvr_mock_reply *reply) {
    return reply->output_tokens >= reply->input->max_tokens;
}

/* Writes the output from token `first` on as a JSON string. */
static void put_output(kvr_buf *out, const kvr_mock_reply *reply, uint32_t first) {
    kvr_buf text = {0};
    for (uint32_t i = first; i < reply->output_tokens; i++) {
        kvr_buf_puts(&text, kvr_words_reply_text(i));
    }
    kvr_json_put_text(out, kvr_buf_text(&text));
    out->failed |= text.failed;
    kvr_buf_free(&text);
}

static void put_newest(kvr_buf *out, const kvr_mock_reply *reply) {
    put_output(out, reply, reply->output_tokens - 1);
}

static void open_object(kvr_buf *out, const kvr_mock_reply *reply) {
    kvr_buf_printf(out, "{\"id\":\"%s\",\"model\":", reply->id);
    kvr_json_put_text(out, kvr_buf_text(&reply->input->model));
}

/* ---- /v1/completions and /v1/chat/completions ------------------------------------------------ */

static void open_choices(kvr_buf *out, const kvr_mock_reply *reply) {
    const kvr_mock_request *input = reply->input;
    const char *chat = input->stream ? "chat.completion.chunk" : "chat.completion";
    kvr_buf_puts(out, input->stream ? "data: " : "");
    open_object(out, reply);
    kvr_buf_printf(out, ",\"object\":\"%s\",\"created\":%" PRIu64 ",\"choices\":[",
                   input->kind == KVR_MOCK_CHAT ? chat : "text_completion", reply->created);
}

static void put_choice(kvr_buf *out, const kvr_mock_reply *reply) {
    bool chat = reply->input->kind == KVR_MOCK_CHAT, stream = reply->input->stream;
    const char *holder =
        stream ? "\"delta\":{\"content\":" : "\"message\":{\"role\":\"assistant\",\"content\":";
    kvr_buf_printf(out, "{\"index\":0,%s", chat ? holder : "\"text\":");
    put_output(out, reply, stream ? reply->output_tokens - 1 : 0);
    kvr_buf_printf(out, "%s,\"logprobs\":null,\"finish_reason\":%s}", chat ? "}" : "",
                   is_last(reply) ? "\"length\"" : "null");
}

static void close_with_usage(kvr_buf *out, const kvr_mock_reply *reply) {
    kvr_buf_printf(out,
                   "],\"usage\":{\"prompt_tokens\":%u,\"total_tokens\":%u,\"completion_tokens\":%u,"
                   "\"prompt_tokens_details\":{\"cached_tokens\":%u}}}",
                   reply->prompt_tokens, reply->prompt_tokens + reply->output_tokens,
                   reply->output_tokens, reply->cached_tokens);
}

static void choices_whole(kvr_buf *out, kvr_mock_reply *reply) {
    open_choices(out, reply);
    put_choice(out, reply);
    close_with_usage(out, reply);
}

static void choices_open(kvr_buf *out, kvr_mock_reply *reply) {
    if (reply->input->kind == KVR_MOCK_CHAT) {
        open_choices(out, reply);
        kvr_buf_puts(out, "{\"index\":0,\"delta\":{\"role\":\"assistant\",\"content\":\"\"},"
                          "\"logprobs\":null,\"finish_reason\":null}]}\n\n");
    }
}

static void choices_token(kvr_buf *out, kvr_mock_reply *reply) {
    open_choices(out, reply);
    put_choice(out, reply);
    kvr_buf_puts(out, "]}\n\n");
}

static void choices_close(kvr_buf *out, kvr_mock_reply *reply) {
    if (reply->input->include_usage) {
        open_choices(out, reply);
        close_with_usage(out, reply);
        kvr_buf_puts(out, "\n\n");
    }
    kvr_buf_puts(out, "data: [DONE]\n\n");
}

/* ---- /v1/responses --------------------------------------------------------------------------- */

#define TEXT_PLACE "\"item_id\":\"msg_0\",\"output_index\":0,\"content_index\":0"

static void put_part(kvr_buf *out, const kvr_mock_reply *reply) {
    kvr_buf_puts(out, "{\"type\":\"output_text\",\"annotations\":[],\"text\":");
    put_output(out, reply, 0);
    kvr_buf_puts(out, "}");
}

static void put_item(kvr_buf *out, const kvr_mock_reply *reply) {
    kvr_buf_printf(out,
                   "{\"id\":\"msg_0\",\"type\":\"message\",\"role\":\"assistant\","
                   "\"status\":\"%s\",\"content\":[",
                   is_last(reply) ? "completed" : "in_progress");
    if (is_last(reply)) {
        put_part(out, reply);
    }
    kvr_buf_puts(out, "]}");
}

static void put_response(kvr_buf *out, const kvr_mock_reply *reply) {
    open_object(out, reply);
    kvr_buf_printf(out,
                   ",\"object\":\"response\",\"created_at\":%" PRIu64 ",\"tools\":[],"
                   "\"tool_choice\":\"none\",\"parallel_tool_calls\":true,\"output\":[",
                   reply->created);
    if (!is_last(reply)) {
        kvr_buf_puts(out, "],\"status\":\"in_progress\",\"usage\":null}");
        return;
    }
    put_item(out, reply);
    kvr_buf_printf(out,
                   "],\"status\":\"incomplete\",\"incomplete_details\":{\"reason\":"
                   "\"max_output_tokens\"},\"usage\":{\"input_tokens\":%u,\"input_tokens_details\":"
                   "{\"cached_tokens\":%u},\"output_tokens\":%u,\"total_tokens\":%u}}",
                   reply->prompt_tokens, reply->cached_tokens, reply->output_tokens,
                   reply->prompt_tokens + reply->output_tokens);
}

static void put_whole_text(kvr_buf *out, const kvr_mock_reply *reply) {
    put_output(out, reply, 0);
}

/* `fields` ends with the name whose value `put` writes. */
static void response_event(kvr_buf *out, kvr_mock_reply *reply, const char *type,
                           const char *fields, void (*put)(kvr_buf *, const kvr_mock_reply *)) {
    kvr_buf_printf(out, "event: response.%s\ndata: {%s:", type, fields);
    put(out, reply);
    kvr_buf_printf(out, ",\"sequence_number\":%u,\"type\":\"response.%s\"}\n\n", reply->sequence++,
                   type);
}

static void response_whole(kvr_buf *out, kvr_mock_reply *reply) {
    put_response(out, reply);
}

static void response_open(kvr_buf *out, kvr_mock_reply *reply) {
    response_event(out, reply, "created", "\"response\"", put_response);
    response_event(out, reply, "in_progress", "\"response\"", put_response);
    response_event(out, reply, "output_item.added", "\"output_index\":0,\"item\"", put_item);
    response_event(out, reply, "content_part.added", TEXT_PLACE ",\"part\"", put_part);
}

static void response_token(kvr_buf *out, kvr_mock_reply *reply) {
    response_event(out, reply, "output_text.delta", TEXT_PLACE ",\"delta\"", put_newest);
}

static void response_close(kvr_buf *out, kvr_mock_reply *reply) {
    response_event(out, reply, "output_text.done", TEXT_PLACE ",\"text\"", put_whole_text);
    response_event(out, reply, "content_part.done", TEXT_PLACE ",\"part\"", put_part);
    response_event(out, reply, "output_item.done", "\"output_index\":0,\"item\"", put_item);
    response_event(out, reply, "completed", "\"response\"", put_response);
}

/* ---- /v1/messages ---------------------------------------------------------------------------- */

static void open_message_event(kvr_buf *out, const char *type, const char *fields) {
    kvr_buf_printf(out, "event: %s\ndata: {\"type\":\"%s\"%s", type, type, fields);
}

static void open_message(kvr_buf *out, const kvr_mock_reply *reply) {
    open_object(out, reply);
    kvr_buf_puts(out, ",\"type\":\"message\",\"role\":\"assistant\",\"content\":[");
}

/* Unlike OpenAI's, this usage leaves cached tokens out of the input. */
static void close_with_message_usage(kvr_buf *out, const kvr_mock_reply *reply) {
    kvr_buf_printf(out,
                   ",\"usage\":{\"input_tokens\":%u,\"output_tokens\":%u,"
                   "\"cache_creation_input_tokens\":0,\"cache_read_input_tokens\":%u}}",
                   reply->prompt_tokens - reply->cached_tokens, reply->output_tokens,
                   reply->cached_tokens);
}

static void message_whole(kvr_buf *out, kvr_mock_reply *reply) {
    open_message(out, reply);
    kvr_buf_puts(out, "{\"type\":\"text\",\"text\":");
    put_output(out, reply, 0);
    kvr_buf_puts(out, "}],\"stop_reason\":\"max_tokens\"");
    close_with_message_usage(out, reply);
}

static void message_open(kvr_buf *out, kvr_mock_reply *reply) {
    open_message_event(out, "message_start", ",\"message\":");
    open_message(out, reply);
    kvr_buf_printf(out, "],\"usage\":{\"input_tokens\":%u,\"output_tokens\":0}}}\n\n",
                   reply->prompt_tokens);
    open_message_event(out, "content_block_start",
                       ",\"index\":0,\"content_block\":{\"type\":\"text\",\"text\":\"\"}}\n\n");
}

static void message_token(kvr_buf *out, kvr_mock_reply *reply) {
    open_message_event(out, "content_block_delta",
                       ",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":");
    put_newest(out, reply);
    kvr_buf_puts(out, "}}\n\n");
}

static void message_close(kvr_buf *out, kvr_mock_reply *reply) {
    open_message_event(out, "content_block_stop", ",\"index\":0}\n\n");
    open_message_event(out, "message_delta", ",\"delta\":{\"stop_reason\":\"max_tokens\"}");
    close_with_message_usage(out, reply);
    kvr_buf_puts(out, "\n\n");
    open_message_event(out, "message_stop", "}\n\n");
}

const kvr_mock_format *kvr_mock_format_of(kvr_mock_api kind) {
    static const kvr_mock_format shapes[] = {
        [KVR_MOCK_COMPLETION] = {"cmpl-", choices_whole, choices_open, choices_token,
                                 choices_close},
        [KVR_MOCK_CHAT] = {"chatcmpl-", choices_whole, choices_open, choices_token, choices_close},
        [KVR_MOCK_RESPONSE] = {"resp_", response_whole, response_open, response_token,
                               response_close},
        [KVR_MOCK_MESSAGE] = {"chatcmpl-", message_whole, message_open, message_token,
                              message_close}};
    return &shapes[kind];
}
