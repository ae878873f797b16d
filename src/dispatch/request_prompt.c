#include "dispatch/request_prompt.h"

#include "core/base/text.h"

/* What is known of the message, or the part of one, that is being read. */
typedef struct {
    size_t first; /* its first piece */
    uint64_t frame;
    kvr_text role;
    bool is_reasoning;
    bool is_tool_result;
    bool has_own_words; /* some content is no tool's result */
} prompt_node;

static bool is_full(const kvr_prompt_reader *reader) {
    return reader->pieces->count - reader->field_start >= KVR_MAX_TEXT_PIECES;
}

static void add_piece(kvr_prompt_reader *reader, kvr_piece piece) {
    if (!piece.text.data) {
        return;
    }
    if (!is_full(reader)) {
        reader->out_of_memory |= !KVR_PUSH(*reader->pieces, piece);
        return;
    }
    kvr_piece *last = &reader->pieces->items[reader->pieces->count - 1];
    last->text.size = (size_t)(piece.text.data + piece.text.size - last->text.data);
    last->kind = KVR_MAX(last->kind, piece.kind);
}

static void read_piece(kvr_prompt_reader *reader, kvr_piece_kind kind, uint64_t frame) {
    add_piece(reader, (kvr_piece){kvr_json_unquoted(reader->json), frame, kind});
}

/* For what has no text of its own: the object that the reader has just left. */
static void add_empty_piece(kvr_prompt_reader *reader, kvr_piece_kind kind) {
    if (reader->json->status == KVR_OK) {
        add_piece(reader, (kvr_piece){.text = {reader->json->at - 1, 0}, .kind = kind});
    }
}

/* Gives a kind to the plain text from piece `first` on. Returns whether there was any. */
static bool classify(kvr_prompt_reader *reader, size_t first, kvr_piece_kind kind) {
    bool found = false;
    for (size_t i = first; i < reader->pieces->count; i++) {
        if (reader->pieces->items[i].kind == KVR_PIECE_TEXT) {
            reader->pieces->items[i].kind = kind;
            found = true;
        }
    }
    return found;
}

/* Templates print a message's reasoning before the rest, wherever the body has it. */
static void add_reasoning(kvr_prompt_reader *reader, const prompt_node *node) {
    kvr_prompt_pieces *pieces = reader->pieces;
    size_t count = pieces->count;
    kvr_piece piece = {.text = kvr_json_unquoted(reader->json), .kind = KVR_PIECE_REASONING};
    if (piece.text.size > 0) {
        add_piece(reader, piece);
    }
    if (pieces->count > count && !is_full(reader)) {
        kvr_piece *first = &pieces->items[node->first];
        memmove(first + 1, first, (count - node->first) * sizeof *first);
        *first = piece;
    }
}

static bool read_content(kvr_prompt_reader *reader);

static uint64_t frame_of(kvr_text name, kvr_text value) {
    return kvr_text_hash(value, kvr_text_hash(name, 0));
}

/* A member that is not text. A sum does not depend on the members' order. */
static void read_frame(kvr_prompt_reader *reader, prompt_node *node, kvr_text name) {
    bool is_role = kvr_text_is(name, "role");
    bool is_type = kvr_text_is(name, "type");
    kvr_text value = kvr_json_unquoted(reader->json);
    if (is_type && KVR_IS_AMONG(value, "text", "input_text", "output_text", "message")) {
        return; /* a text is the same with or without its wrapper */
    }
    node->role = is_role ? value : node->role;
    node->is_reasoning |= is_type && KVR_IS_AMONG(value, "reasoning", "redacted_thinking");
    node->is_tool_result |= is_type && kvr_text_is(value, "tool_result");
    node->frame += frame_of(name, value);
}

static void read_member(kvr_prompt_reader *reader, prompt_node *node, kvr_text name) {
    if (KVR_IS_AMONG(name, "content", "text", "output", "summary")) {
        node->has_own_words |= read_content(reader);
    } else if (KVR_IS_AMONG(name, "tool_calls", "function_call", "arguments", "input")) {
        read_piece(reader, KVR_PIECE_REPLY, 0);
    } else if (KVR_IS_AMONG(name, "reasoning_content", "reasoning", "thinking")) {
        add_reasoning(reader, node);
    } else if (KVR_IS_AMONG(name, "image_url", "video_url", "audio_url", "input_audio", "source",
                            "image_embeds", "audio_embeds", "file", "file_data")) {
        node->has_own_words = true;
        read_piece(reader, KVR_PIECE_MEDIA, 0);
    } else if (kvr_text_is(name, "cache_control")) {
        kvr_json_skip(reader->json);
    } else {
        read_frame(reader, node, name);
    }
}

/* Reads a message or a part. Its frame goes on its first piece, which is empty if it has no text.
 */
static prompt_node read_object(kvr_prompt_reader *reader) {
    kvr_prompt_pieces *pieces = reader->pieces;
    prompt_node node = {.first = pieces->count};
    kvr_json_object(reader->json);
    for (kvr_text name; kvr_json_given_member(reader->json, &name);) {
        read_member(reader, &node, name);
    }
    if (pieces->count == node.first) {
        add_empty_piece(reader, KVR_PIECE_TEXT);
    }
    if (pieces->count > node.first) {
        pieces->items[node.first].frame += node.frame;
    }
    if (node.is_reasoning) {
        classify(reader, node.first, KVR_PIECE_REASONING);
    }
    return node;
}

/* Reads a text, a part or a list of them, and returns whether it holds more than tools' results.
 * The JSON reader's limit on depth bounds the recursion. */
static bool read_content(kvr_prompt_reader *reader) {
    kvr_json_type type = kvr_json_peek(reader->json);
    if (type == KVR_JSON_OBJECT) {
        prompt_node part = read_object(reader);
        return part.has_own_words && !part.is_tool_result;
    }
    if (type != KVR_JSON_ARRAY) {
        read_piece(reader, KVR_PIECE_TEXT, 0);
        return true;
    }
    bool has_own_words = false;
    for (kvr_json_array(reader->json); kvr_json_element(reader->json);) {
        has_own_words |= read_content(reader);
    }
    return has_own_words;
}

/* Claude Code opens its system prompt with a block that differs in each request. */
static void drop_billing(kvr_prompt_reader *reader, size_t first) {
    kvr_prompt_pieces *pieces = reader->pieces;
    size_t kept = first;
    for (size_t i = first; i < pieces->count; i++) {
        if (!kvr_text_starts(pieces->items[i].text, "x-anthropic-billing-header")) {
            pieces->items[kept++] = pieces->items[i];
        } else if (i + 1 < pieces->count) {
            pieces->items[i + 1].frame += pieces->items[i].frame;
        }
    }
    pieces->count = kept;
}

/* With no reasoning parser, the reasoning comes back inside the answer, and templates cut it out.
 * The tag's brackets may be escaped. memmem would take several times as long as memchr. */
static void find_inline_reasoning(kvr_piece *piece) {
    const char *end = piece->text.data + piece->text.size;
    for (const char *at = piece->text.data;
         piece->kind == KVR_PIECE_TEXT && (at = memchr(at, '/', (size_t)(end - at))); at++) {
        if (kvr_text_starts((kvr_text){at, (size_t)(end - at)}, "/think")) {
            piece->kind = KVR_PIECE_REASONING;
        }
    }
}

static void read_message(kvr_prompt_reader *reader) {
    prompt_node message = read_object(reader);
    if (reader->pieces->count == message.first) {
        return;
    }
    if (kvr_text_is(message.role, "user") && message.has_own_words) {
        if (!classify(reader, message.first, KVR_PIECE_USER)) {
            add_empty_piece(reader, KVR_PIECE_USER);
        }
    } else if (kvr_text_is(message.role, "assistant")) {
        find_inline_reasoning(&reader->pieces->items[message.first]);
        classify(reader, message.first, KVR_PIECE_REPLY);
    } else if (reader->drops_billing && kvr_text_is(message.role, "system")) {
        drop_billing(reader, message.first);
    }
}

void kvr_prompt_read_messages(kvr_prompt_reader *reader) {
    if (kvr_json_peek(reader->json) != KVR_JSON_ARRAY) {
        /* It is one user message, and must match the list that the next turn makes of it. */
        read_piece(reader, KVR_PIECE_USER, frame_of(kvr_text_of("role"), kvr_text_of("user")));
        return;
    }
    for (kvr_json_array(reader->json); kvr_json_element(reader->json);) {
        if (kvr_json_peek(reader->json) == KVR_JSON_OBJECT) {
            read_message(reader);
        } else {
            read_content(reader);
        }
    }
}

void kvr_prompt_read_system(kvr_prompt_reader *reader) {
    bool has_blocks = kvr_json_peek(reader->json) == KVR_JSON_ARRAY;
    read_content(reader);
    if (has_blocks && reader->drops_billing) {
        drop_billing(reader, reader->field_start);
    }
}

/* Templates print a tool as JSON, with its members in the client's order. */
static void read_tool(kvr_prompt_reader *reader) {
    kvr_json_object(reader->json);
    for (kvr_text name; kvr_json_member(reader->json, &name);) {
        bool is_dropped = kvr_text_is(name, "cache_control");
        uint64_t frame = kvr_text_hash(name, 0);
        kvr_text value = kvr_json_skip(reader->json);
        if (!is_dropped) {
            add_piece(reader, (kvr_piece){.text = value, .frame = frame});
        }
    }
}

void kvr_prompt_read_tools(kvr_prompt_reader *reader) {
    if (kvr_json_peek(reader->json) != KVR_JSON_ARRAY) {
        kvr_prompt_read_text(reader);
        return;
    }
    for (kvr_json_array(reader->json); kvr_json_element(reader->json);) {
        if (kvr_json_peek(reader->json) == KVR_JSON_OBJECT) {
            read_tool(reader);
        } else {
            kvr_prompt_read_text(reader);
        }
    }
}

void kvr_prompt_read_text(kvr_prompt_reader *reader) {
    read_piece(reader, KVR_PIECE_TEXT, 0);
}

void kvr_prompt_read_media(kvr_prompt_reader *reader) {
    read_piece(reader, KVR_PIECE_MEDIA, 0);
}
