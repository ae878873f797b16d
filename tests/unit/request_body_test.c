/* What routing reads from a request's body. Bodies are written with ' for ". */
#include <stdlib.h>

#include "core/base/hash.h"
#include "core/base/text.h"
#include "dispatch/request_body.h"
#include "support/unit.h"

static kvr_request_body body;
static kvr_buf source;

static kvr_status try_read(kvr_api api, const char *text) {
    kvr_request_body_free(&body);
    kvr_buf_clear(&source);
    for (; *text; text++) {
        kvr_buf_add(&source, *text == '\'' ? "\"" : text, 1);
    }
    return kvr_request_body_read(&body, api, kvr_buf_text(&source), NULL);
}

static void read_body(kvr_api api, const char *text) {
    assert_int_equal(try_read(api, text), KVR_OK);
}

static void assert_text(kvr_text text, const char *expected) {
    char *copy = kvr_text_dup(text);
    assert_string_equal(copy, expected);
    free(copy);
}

/* Each piece as a letter for its kind, and its text: "U:hi A:hello ". */
static void assert_pieces(const char *expected) {
    kvr_buf list = {0};
    for (size_t i = 0; i < body.pieces.count; i++) {
        const kvr_piece *piece = &body.pieces.items[i];
        kvr_buf_printf(&list, "%c:%.*s ", "TUARM"[piece->kind], KVR_TEXT_ARG(piece->text));
    }
    assert_string_equal(kvr_buf_string(&list), expected);
    kvr_buf_free(&list);
}

/* All that learning is told of a body. */
static uint64_t identity(kvr_api api, const char *text) {
    read_body(api, text);
    uint64_t hash = body.template_hash;
    for (size_t i = 0; i < body.pieces.count; i++) {
        const kvr_piece *piece = &body.pieces.items[i];
        hash = kvr_text_hash(piece->text, kvr_hash_pair(hash, piece->frame + piece->kind));
    }
    return hash;
}

TEST(members_keep_repeats_nulls_and_escaped_names) {
    read_body(KVR_API_CHAT, "{ 'model':'a' , 'x' : null,'mod\\u0065l' :'b\\/c'}");
    assert_int_equal(body.members.count, 3);
    assert_text(body.members.items[1].whole, "\"x\" : null");
    assert_text(body.members.items[2].name, "model");
    assert_text(body.members.items[2].whole, "\"mod\\u0065l\" :\"b\\/c\"");
    assert_text(body.members.items[2].value, "\"b\\/c\"");
    assert_text(body.model, "b/c");
}

TEST(a_name_is_decoded_however_long_its_escapes_are) {
    const char *name = "disagg_prefill_dp_rank_and_more";
    kvr_buf text = {0};
    kvr_buf_puts(&text, "{'");
    for (const char *c = name; *c; c++) {
        kvr_buf_printf(&text, "\\u%04x", (unsigned)*c);
    }
    kvr_buf_puts(&text, "':1}");
    read_body(KVR_API_CHAT, kvr_buf_string(&text));
    assert_text(body.members.items[0].name, name);
    kvr_buf_free(&text);
}

TEST(members_are_bounded) {
    kvr_buf text = {0};
    for (int i = 0; i <= KVR_MAX_BODY_MEMBERS; i++) {
        kvr_buf_puts(&text, i == 0 ? "{'a':1" : ",'a':1");
    }
    kvr_buf_puts(&text, "}");
    assert_int_equal(try_read(KVR_API_CHAT, kvr_buf_string(&text)), KVR_ELIMIT);
    kvr_buf_free(&text);
}

TEST(settings_are_read_as_leniently_as_engines_read_them) {
    read_body(KVR_API_CHAT, "{'stream':false,'stream':'True','n':2.0,'prompt_logprobs':0,"
                            "'max_completion_tokens':7,'max_tokens':9,'background':null}");
    assert_true(body.stream && body.has_prompt_logprobs && !body.background);
    assert_int_equal(body.n, 2);
    assert_int_equal(body.max_tokens, 7);
}

TEST(pythons_numbers_hide_nothing) {
    read_body(KVR_API_CHAT, "{'logit_bias':{'1':-Infinity},'metadata':{'a':NaN,'user_id':'s'},"
                            "'model':'m'}");
    assert_text(body.model, "m");
    assert_text(body.session, "s");
}

TEST(a_list_is_placed_by_its_first_prompt_and_measured_whole) {
    read_body(KVR_API_GENERATE,
              "{'input_ids':[[1,2,3],[4, 5]],'sampling_params':{'n':8,'max_new_tokens':5}}");
    assert_int_equal(body.tokens.count, 3);
    assert_int_equal(body.prompt_count, 2);
    assert_int_equal(body.list_tokens, 5);
    assert_int_equal(body.n, 8);
    assert_int_equal(body.max_tokens, 5);

    read_body(KVR_API_COMPLETIONS, "{'prompt':['one','three']}");
    assert_pieces("T:one ");
    assert_int_equal(body.list_bytes, 8);
}

TEST(a_field_is_found_by_its_dotted_path) {
    read_body(KVR_API_CHAT, "{'a':{'b':1,'b':{'c':'x\\ny','n':-2.5,'t':true}},'list':[1]}");
    kvr_buf storage = {0};
    assert_text(kvr_request_body_field(&body, kvr_text_of("a.b.c"), &storage).string, "x\ny");
    assert_true(kvr_request_body_field(&body, kvr_text_of("a.b.n"), &storage).number == -2.5);
    kvr_scalar truth = kvr_request_body_field(&body, kvr_text_of("a.b.t"), &storage);
    assert_true(truth.type == KVR_SCALAR_BOOLEAN && truth.number == 1);
    const char *const others[] = {"a", "a.b.c.d", "a.", "", "list", "list.0", "none.b"};
    for (size_t i = 0; i < KVR_COUNT(others); i++) {
        assert_int_equal(kvr_request_body_field(&body, kvr_text_of(others[i]), &storage).type,
                         KVR_SCALAR_NONE);
    }
    kvr_buf_free(&storage);
}

TEST(the_most_specific_session_wins) {
    read_body(KVR_API_MESSAGES, "{'user':'u','metadata':{'user_id':'agent'}}");
    assert_text(kvr_request_session(&body, (kvr_http_headers){0}), "agent");
    kvr_pair header = {kvr_text_of("X-Claude-Code-Session-Id"), kvr_text_of("s")};
    assert_text(kvr_request_session(&body, (kvr_http_headers){&header, 1}), "s");
}

TEST(a_chat_is_read_in_the_order_of_its_template) {
    read_body(KVR_API_CHAT,
              "{'messages':[{'role':'user','content':[{'type':'image_url','image_url':'i'}]},"
              "{'role':'assistant','content':'a','reasoning':'r','tool_calls':[1]},"
              "{'role':'tool','content':'t'},{'role':'assistant','content':'x</think>y'}],"
              "'tools':[{'function':2}]}");
    assert_pieces("T:2 M:i U: R:r A:a A:[1] T:t R:x</think>y ");
}

TEST(a_tools_result_is_no_turn_of_the_user) {
    read_body(KVR_API_MESSAGES,
              "{'messages':[{'role':'assistant','content':[{'type':'thinking','thinking':'r'}]},"
              "{'role':'user','content':[{'type':'tool_result','content':'t'}]},"
              "{'role':'user','content':[{'type':'tool_result','content':'t'},{'text':'u'}]}],"
              "'system':'s'}");
    assert_pieces("T:s R:r T:t U:t U:u ");
}

TEST(the_items_of_a_response_are_told_apart) {
    read_body(KVR_API_RESPONSES,
              "{'input':[{'type':'reasoning','content':[{'type':'reasoning_text','text':'r'}]},"
              "{'type':'function_call','arguments':'a'},{'output':'t'}],'instructions':'s'}");
    assert_pieces("T:s R:r A:a T:t ");
}

TEST(spellings_that_give_the_same_tokens_are_alike) {
    assert_int_equal(
        identity(KVR_API_MESSAGES, "{'system':'s','tools':[{'name':'f'}],"
                                   "'messages':[{'role':'user','content':'u'}]}"),
        identity(KVR_API_MESSAGES,
                 "{'messages':[{'content':[{'type':'text','text':'u','cache_control':{}}],"
                 "'role':'user','name':null}],'tools':[{'name':'f','cache_control':{}}],"
                 "'system':[{'type':'text','text':'x-anthropic-billing-header: 1'},{'text':'s'}],"
                 "'temperature':1,'stream':true,'metadata':{},'thinking':null}"));
    assert_int_equal(identity(KVR_API_RESPONSES, "{'input':'u'}"),
                     identity(KVR_API_RESPONSES, "{'input':[{'role':'user','content':'u'}]}"));
}

TEST(whatever_a_template_could_print_tells_prompts_apart) {
    const char *const bodies[] = {
        "{'messages':[{'role':'user','content':'u'}]}",
        "{'messages':[{'role':'system','content':'u'}]}",
        "{'messages':[{'role':'user','content':'u','name':'ann'}]}",
        "{'messages':[{'role':'user','content':[{'type':'new','text':'u'}]}]}",
        "{'messages':[{'role':'assistant'},{'role':'user','content':'u'}]}",
        "{'messages':[{'role':'user','content':'u'}],'chat_template_kwargs':{'a':1}}",
        "{'messages':[{'role':'user','content':'u'}],'chat_template_kwargs':{'a':2}}",
        "{'messages':[{'role':'user','content':'u'}],'a_new_field':1}",
        "{'messages':[{'role':'user','content':'u'}],'messages':[]}",
        "{'messages':[{'role':'system','content':'x-anthropic-billing-header: 1'}]}",
        "{'messages':[{'role':'system','content':'x-anthropic-billing-header: 2'}]}",
    };
    for (size_t i = 0; i < KVR_COUNT(bodies); i++) {
        for (size_t j = 0; j < i; j++) {
            assert_int_not_equal(identity(KVR_API_CHAT, bodies[i]),
                                 identity(KVR_API_CHAT, bodies[j]));
        }
    }
}

TEST(pieces_past_the_limit_join_the_last) {
    kvr_buf text = {0};
    kvr_buf_puts(&text, "{'messages':[");
    for (int i = 0; i < KVR_MAX_TEXT_PIECES; i++) {
        kvr_buf_puts(&text, "{'content':'a'},");
    }
    kvr_buf_puts(&text, "{'content':'b','reasoning':'z'}]}");
    read_body(KVR_API_CHAT, kvr_buf_string(&text));
    assert_int_equal(body.pieces.count, KVR_MAX_TEXT_PIECES);
    assert_text(body.pieces.items[KVR_MAX_TEXT_PIECES - 1].text,
                "a\"},{\"content\":\"b\",\"reasoning\":\"z\"");
    kvr_buf_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(members_keep_repeats_nulls_and_escaped_names),
        cmocka_unit_test(a_name_is_decoded_however_long_its_escapes_are),
        cmocka_unit_test(members_are_bounded),
        cmocka_unit_test(settings_are_read_as_leniently_as_engines_read_them),
        cmocka_unit_test(pythons_numbers_hide_nothing),
        cmocka_unit_test(a_list_is_placed_by_its_first_prompt_and_measured_whole),
        cmocka_unit_test(a_field_is_found_by_its_dotted_path),
        cmocka_unit_test(the_most_specific_session_wins),
        cmocka_unit_test(a_chat_is_read_in_the_order_of_its_template),
        cmocka_unit_test(a_tools_result_is_no_turn_of_the_user),
        cmocka_unit_test(the_items_of_a_response_are_told_apart),
        cmocka_unit_test(spellings_that_give_the_same_tokens_are_alike),
        cmocka_unit_test(whatever_a_template_could_print_tells_prompts_apart),
        cmocka_unit_test(pieces_past_the_limit_join_the_last),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    kvr_request_body_free(&body);
    kvr_buf_free(&source);
    return failures;
}
