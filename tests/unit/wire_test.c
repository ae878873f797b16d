#include <malloc.h>
#include <stdlib.h>

#include "core/base/array.h"
#include "core/base/bounds.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "core/wire/decoder.h"
#include "core/wire/integers.h"
#include "support/batch_text.h"
#include "support/unit.h"
#include "support/wire_oracle.h"

#define STORE "'type':'BlockStored','block_hashes':[1,2],'token_ids':[5,6],'block_size':1"
#define ROOT "{" STORE ",'parent_block_hash':null"
#define CHILD "{" STORE ",'parent_block_hash':9"
#define READ "stored [1,2] tokens=[5,6] size=1"
#define READ_CHILD "stored [1,2] parent=9 tokens=[5,6] size=1"

static kvr_decoder *decoder;
static kvr_buf payload;
static kvr_batch batch;
static kvr_error error;

static kvr_status decode_payload(void) {
    assert_null(check_payload(kvr_buf_text(&payload)));
    return kvr_decoder_decode(decoder, payload.data, payload.size, &batch, &error);
}

static kvr_status decode_json(const char *json) {
    kvr_buf_clear(&payload);
    pack_json(&payload, json);
    return decode_payload();
}

static kvr_status decode_hex(const char *digits) {
    kvr_buf_clear(&payload);
    unhex(&payload, digits);
    return decode_payload();
}

/* The events are read twice over, so that the second time they can take the first's shape. */
static void expect(const char *events, const char *wanted) {
    kvr_buf json = {0};
    kvr_buf twice = {0};
    kvr_buf got = {0};
    kvr_buf_printf(&json, "[1.5,[%s,%s],0]", events, events);
    kvr_buf_printf(&twice, "%s; %s", wanted, wanted);
    assert_int_equal(decode_json(kvr_buf_string(&json)), KVR_OK);
    describe_events(&got, &batch);
    assert_string_equal(kvr_buf_string(&got), kvr_buf_string(&twice));
    kvr_buf_free(&json);
    kvr_buf_free(&twice);
    kvr_buf_free(&got);
}

TEST(reads_every_field_of_a_map_in_any_order) {
    expect("{'new':[{'a':[1]}],'session_id':'s','ownership':'kvcr','locality':'REMOTE',"
           "'kv_cache_spec_sliding_window':64,'kv_cache_spec_kind':'sliding_window','group_idx':3,"
           "'lora_name':'sql','medium':'CPU','lora_id':7,'cache_salt':'red',"
           "'parent_block_hash':9," STORE "}",
           READ_CHILD " lora_id=7 lora=sql salt=red kind=sliding_window window=64 session=s "
                      "medium=CPU group=3 locality=REMOTE owner=kvcr");
    expect("{'ownership':'kvcr','block_hashes':[4],'group_idx':0,'type':'BlockRemoved'}",
           "removed [4] group=0 owner=kvcr");
    expect("{'type':'AllBlocksCleared'},['AllBlocksCleared']", "cleared; cleared");
}

TEST(reads_arrays_of_every_length) {
    expect("['BlockStored',[1,2],null,[5,6],1]", READ);
    expect("['BlockStored',[1,2],null,[5,6],1,3,'GPU']", READ " lora_id=3 medium=GPU");
    expect("['BlockStored',[1,2],null,[5,6],1,null,'',null,null,2,'mamba',8,'later',[1]]",
           READ " kind=mamba window=8 group=2");
    expect("['BlockRemoved',[1]],['BlockRemoved',[2],'CPU',1,'later']",
           "removed [1]; removed [2] medium=CPU group=1");
    expect("['BlockStored',[1,2],null,[5,6]],['BlockStored'],['BlockRemoved'],[]",
           "stored fault=block_size; stored fault=block_hashes; removed fault=block_hashes; "
           "unknown fault=type");
}

TEST(reads_each_releases_offload_and_hybrid_stores) {
    expect("['BlockStored',['bin:aa0000000000000001',2],null,[],16,null,'CPU',null]",
           "stored [1,2] tokens=[] size=16 medium=CPU");
    expect("['BlockStored',['bin:aa0000000000000001'],null,[],0,null,'CPU',null,null,null]",
           "stored [1] tokens=[] size=0 medium=CPU");
    expect("{'type':'BlockStored','block_hashes':[1],'parent_block_hash':9,'token_ids':[],"
           "'block_size':4,'medium':'CPU','group_idx':1,'kv_cache_spec_kind':'mamba'}",
           "stored [1] parent=9 tokens=[] size=4 kind=mamba medium=CPU group=1");
    expect("['BlockStored',[2],null,[5,6,7,8],1,null,'GPU',null,[null],1,'sliding_window',2]",
           "stored [2] tokens=[5,6,7,8] size=1 kind=sliding_window window=2 medium=GPU group=1");
    expect("['BlockStored',[],9,[5,6],2,null,'GPU',null,null,1,'mamba']",
           "stored [] parent=9 tokens=[5,6] size=2 kind=mamba medium=GPU group=1");
}

TEST(brings_every_form_of_hash_to_64_bits) {
    expect("['BlockRemoved',[-1,'u64:18446744073709551614',0,'bin:aabb0000000000000102','bin:07']]",
           "removed [18446744073709551615,18446744073709551614,0,258,7]");
    expect("['BlockRemoved',[5000000000,-5000000000,5000000001,3,5000000002,5000000003]]",
           "removed [5000000000,18446744068709551616,5000000001,3,5000000002,5000000003]");
    expect("{" STORE ",'parent_block_hash':'bin:ff0000000000000009'}", READ_CHILD);
}

TEST(finds_the_salt_in_each_producers_form) {
    expect(ROOT ",'extra_keys':[['red'],null]}", READ " salt=red");
    expect(ROOT ",'extra_keys':[['dynamo-cache-salt:red'],null]}", READ " salt=red");
    expect(ROOT ",'cache_salt':'red','extra_keys':[['red'],[]]}", READ " salt=red");
    expect("['BlockStored',[1,2],null,[5,6],1,null,null,{'x':[1],'cache_salt':'red'}]",
           READ " salt=red");
    expect(ROOT ",'extra_keys':[['sql'],['sql']],'lora_name':'sql'}", READ " lora=sql");
    expect(ROOT ",'extra_keys':[['sql','sql'],['sql']],'lora_name':'sql'}",
           READ " lora=sql salt=sql");
    expect(ROOT ",'cache_salt':'','lora_name':''}", READ);
}

TEST(marks_blocks_that_cover_more_than_text) {
    expect(ROOT ",'extra_keys':[null,[['image',-2]]]}", READ " opaque=1");
    expect(ROOT ",'extra_keys':[['bin:ab'],null]}", READ " opaque=2");
    expect(ROOT ",'extra_keys':[[['image',0],'red'],null]}", READ " salt=red opaque=2");
    expect(ROOT ",'extra_keys':[['image','red'],null]}", READ " salt=red opaque=2");
    expect(ROOT ",'extra_keys':[null,['image']]}", READ " opaque=1");
    expect(ROOT ",'extra_keys':[['blue'],null],'cache_salt':'red'}", READ " salt=red opaque=2");
    expect(CHILD ",'extra_keys':[['red'],null]}", READ_CHILD " opaque=2");
    expect("['BlockStored',[1,2,3,4],null,[5,6,7,8],1,null,null,null,[null,null,null,['image']]]",
           "stored [1,2,3,4] tokens=[5,6,7,8] size=1 opaque=1");
    expect("['BlockStored',[1,2,3,4],null,[5,6,7,8],1,null,null,null,[null,null,null,null],2]",
           "stored [1,2,3,4] tokens=[5,6,7,8] size=1 group=2");
    expect(ROOT ",'mm_routing_spans':[[],[[0,1,'label']]]}", READ " opaque=1");
    expect("['BlockStored',[1,2],null,[5,6,7,5000000000],2]",
           "stored [1,2] tokens=[5,6,7,4294967295] wide=[5,6,7,5000000000] size=2 opaque=1");
}

TEST(turns_both_forms_of_eagle_into_lookahead) {
    expect(ROOT ",'lookahead_token_ids':[[6,7],null]}", READ " lookahead=[6,7][]");
    expect(ROOT ",'lookahead_token_ids':[[],[]]}", READ);
    expect("['BlockStored',[1,2],null,[[5,6],[6,7],[7,8],[8,9]],2]",
           "stored [1,2] tokens=[5,6,7,8] size=2 pairs=[7][9]");
}

TEST(reads_other_producers) {
    expect("{'event_type':'stored','seq_hashes':[1],'parent_block_hash':null,'token_ids':null,"
           "'block_size':null,'medium':'cpu'}",
           "stored [1] tokens=[] size=0 medium=cpu");
    expect("'bin:93ac426c6f636b52656d6f7665649105a24653'", "removed [5] medium=FS");
    expect("['BlockStored',[1],0,[],0,null,'SHARED_STORAGE']",
           "stored [1] parent=0 tokens=[] size=0 medium=SHARED_STORAGE");
    assert_int_equal(decode_json("[1800000000500,[]]"), KVR_OK);
    assert_true(batch.timestamp_s == 1800000000.5 && !batch.has_rank);
    assert_int_equal(
        decode_json("{'events':[['AllBlocksCleared']],'ts':2.5,'data_parallel_rank':300}"), KVR_OK);
    assert_true(batch.timestamp_s == 2.5 && batch.dp_rank == 300 && batch.event_count == 1);
}

TEST(a_bad_event_names_its_field_and_costs_no_other) {
    static const char *const CASES[][2] = {
        {"['BlockStored',[1,[2]],null,[5,6],1]", "stored fault=block_hashes"},
        {"['BlockStored',[1],'text',[5],1]", "stored fault=parent_block_hash"},
        {"['BlockStored',[1],null,[5,-6,{'a':1},7,8],5,null,'CPU']",
         "stored fault=token_ids medium=CPU"},
        {"['BlockStored',[1],null,[[5,6],7],2]", "stored fault=token_ids"},
        {"['BlockStored',[1],null,[[5,6]],2]", "stored fault=token_ids"},
        {"['BlockStored',[1],null,[5],0]", "stored fault=block_size"},
        {"['BlockStored',[1],null,[5],1048577]", "stored fault=block_size"},
        {"{" STORE "}", "stored fault=parent_block_hash"},
        {ROOT ",'lora_name':4}", "stored fault=lora_name"},
        {ROOT ",'extra_keys':'red'}", "stored fault=extra_keys"},
        {ROOT ",'lookahead_token_ids':[[6]]}", "stored fault=lookahead_token_ids"},
        {ROOT ",'lookahead_token_ids':[[6],[[7]]]}", "stored fault=lookahead_token_ids"},
        {"['BlockRemoved','text','CPU']", "removed fault=block_hashes medium=CPU"},
        {"['BlockRemoved',[1],'GPU',-1]", "removed fault=group_idx medium=GPU"},
        {"{'type':'BlockRemoved','block_hashes':[1],'token_ids':'text'}", "removed [1]"},
        {"{'type':'BlockPolished','block_hashes':'text'}", "unknown"},
        {"7", "unknown fault=type"},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        char events[512];
        char wanted[512];
        snprintf(events, sizeof events, "%s},%s,['BlockRemoved',[3]]", ROOT, CASES[i][0]);
        snprintf(wanted, sizeof wanted, "%s; %s; removed [3]", READ, CASES[i][1]);
        expect(events, wanted);
    }
}

TEST(an_event_takes_nothing_from_the_one_whose_shape_it_has) {
    expect(ROOT ",'extra_keys':[['red'],[['image',0]]],'lookahead_token_ids':[[6],[7]]}," CHILD
                ",'extra_keys':null,'lookahead_token_ids':null}",
           READ " salt=red opaque=1 lookahead=[6][7]; " READ_CHILD);
    expect("['BlockRemoved',[1],'GPU',0],['BlockRemoved',[2,3],'GPU',1],['BlockRemoved',4,'GPU',1]",
           "removed [1] medium=GPU group=0; removed [2,3] medium=GPU group=1; "
           "removed fault=block_hashes medium=GPU");
}

TEST(refuses_what_is_no_batch) {
    static const char *const CASES[][2] = {
        {"", "cut short"},           {"c1", "not msgpack"},     {"05", "[time, events, rank]"},
        {"920105", "[time, events"}, {"92a17890", "its time"},  {"930190ff", "its rank"},
        {"92019000", "more bytes"},  {"920191c40191", "short"},
    };
    for (size_t i = 0; i < KVR_COUNT(CASES); i++) {
        assert_int_equal(decode_hex(CASES[i][0]), KVR_EINVAL);
        assert_non_null(strstr(error.message, CASES[i][1]));
        assert_int_equal(batch.event_count, 0);
    }
    assert_int_equal(decode_json("[1.5,[" CHILD ",'extra_keys':[null,['a']]}," ROOT "}],0]"),
                     KVR_OK);
    while (payload.size-- > 0) {
        assert_int_equal(decode_payload(), KVR_EINVAL);
    }
}

static kvr_status decode_repeated(const char *head, char byte, size_t count, const char *tail) {
    kvr_buf_clear(&payload);
    unhex(&payload, head);
    memset(kvr_buf_room(&payload, count), byte, count);
    payload.size += count;
    unhex(&payload, tail);
    return kvr_decoder_decode(decoder, payload.data, payload.size, &batch, &error);
}

TEST(refuses_what_is_past_a_limit) {
    assert_int_equal(decode_repeated("94019000", (char)0x91, KVR_MAX_NESTING, "00"), KVR_OK);
    assert_int_equal(decode_repeated("94019000", (char)0x91, 1000000, "00"), KVR_EINVAL);
    assert_non_null(strstr(error.message, "nests"));
    assert_int_equal(decode_repeated("9201dd00100001", 0, KVR_MAX_BATCH_EVENTS + 1, ""),
                     KVR_ELIMIT);
    assert_int_equal(kvr_decoder_decode(decoder, "", KVR_MAX_MESSAGE_BYTES + 1, &batch, NULL),
                     KVR_ELIMIT);
    const char *removal = "92019193ac426c6f636b52656d6f76656490da1001";
    assert_int_equal(decode_repeated(removal, 'x', KVR_MAX_NAME_BYTES + 1, ""), KVR_OK);
    assert_non_null(strstr(batch.events[0].fault, "medium"));
}

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

TEST(gives_back_what_a_giant_message_took) {
    const char *store = "92019195ab426c6f636b53746f7265649101c0dd00800000";
    assert_int_equal(decode_repeated(store, 7, 1 << 23, "01"), KVR_OK);
    assert_int_equal(batch.events[0].tokens[(1 << 23) - 1], 7);
    size_t during = heap_bytes();
    assert_int_equal(kvr_decoder_decode(decoder, "\x92\x01\x90", 3, &batch, NULL), KVR_OK);
    if (during < 32 << 20) {
        SKIP_WITHOUT("libc's heap, which a sanitizer replaces");
    }
    assert_true(heap_bytes() + (30 << 20) < during);
}

/* Values are made of tags' own bytes often enough to mislead a loop that guesses. */
static uint32_t awkward_token(uint64_t *seed, unsigned max_bytes) {
    uint32_t token = 0;
    for (uint64_t bytes = 1 + kvr_random(seed) % max_bytes; bytes > 0; bytes--) {
        uint64_t draw = kvr_random(seed);
        token = token << 8 | (uint8_t)(draw & 1 ? 0xcb + (draw >> 8) % 5 : draw >> 8);
    }
    return token;
}

TEST(every_token_reader_takes_what_the_writer_wrote) {
    kvr_token_reader readers[KVR_MAX_TOKEN_READERS];
    size_t reader_count = kvr_token_readers(readers);
    for (uint64_t round = 0, seed = 1; round < 4000; round++) {
        uint32_t tokens[200];
        uint32_t read[200];
        char bytes[sizeof tokens * 2] = {0};
        size_t count = round % 200;
        for (size_t i = 0; i < count; i++) {
            tokens[i] = awkward_token(&seed, 1 + (unsigned)(round / 200 % 4));
        }
        size_t size = kvr_tokens_write(bytes, tokens, count);
        for (size_t i = 0; i < reader_count; i++) {
            kvr_cursor cursor = kvr_cursor_over(bytes, sizeof bytes);
            assert_int_equal(readers[i](&cursor, read, count), count);
            assert_int_equal(kvr_cursor_left(&cursor), sizeof bytes - size);
            assert_true(memcmp(read, tokens, count * sizeof *read) == 0);
        }
        bytes[kvr_random(&seed) % (size + 1)] = (char)kvr_random(&seed);
        assert_null(check_integers((kvr_text){bytes, size}));
    }
}

static void expect_written(kvr_encoding encoding, const char *events, const char *wanted) {
    char json[1024];
    snprintf(json, sizeof json, "[1.5,[%s],2]", events);
    assert_int_equal(decode_json(json), KVR_OK);
    kvr_encoder *encoder = kvr_encoder_new(encoding);
    kvr_text written;
    assert_int_equal(kvr_encoder_encode(encoder, &batch, &written), wanted ? KVR_OK : KVR_EINVAL);
    if (wanted) {
        snprintf(json, sizeof json, "[1.5,[%s],2]", wanted);
        kvr_buf_clear(&payload);
        pack_json(&payload, json);
        assert_int_equal(written.size, payload.size);
        assert_memory_equal(written.data, payload.data, payload.size);
    }
    kvr_encoder_free(encoder);
}

TEST(writes_the_bytes_that_vllm_would) {
    const char *events =
        "{'type':'BlockStored','block_hashes':['u64:18446744073709551614',2],"
        "'parent_block_hash':null,'token_ids':[1,200,3000,70000],'block_size':2,'lora_id':1,"
        "'medium':'GPU','lora_name':'sql','extra_keys':[['sql'],['sql',['image',1]]],'group_idx':0,"
        "'kv_cache_spec_kind':'full_attention'},"
        "{'type':'BlockRemoved','block_hashes':[2],'medium':'GPU','group_idx':0},"
        "{'type':'AllBlocksCleared'}";
    expect_written(KVR_ENCODING_MAP, events, events);
    expect_written(
        KVR_ENCODING_ARRAY, events,
        "['BlockStored',['u64:18446744073709551614',2],null,[1,200,3000,70000],2,1,'GPU',"
        "'sql',[['sql'],['sql',['image',1]]],0,'full_attention'],"
        "['BlockRemoved',[2],'GPU',0],['AllBlocksCleared']");
}

TEST(an_array_never_says_more_than_its_event) {
    expect_written(
        KVR_ENCODING_ARRAY, ROOT ",'cache_salt':'red'}",
        "['BlockStored',[1,2],null,[5,6],1,null,null,null,[['dynamo-cache-salt:red'],null]]");
    expect_written(KVR_ENCODING_ARRAY, ROOT ",'lookahead_token_ids':[[6],[7]]}",
                   "['BlockStored',[1,2],null,[[5,6],[6,7]],1,null,null,null,[null,null]]");
    expect_written(KVR_ENCODING_ARRAY, ROOT ",'lookahead_token_ids':[[6,7],[7,8]]}",
                   "['BlockStored',[1,2],null,[5,6],1,null,null,null,[[['opaque',0]],null]]");
    expect_written(KVR_ENCODING_ARRAY, ROOT ",'locality':'REMOTE'}", NULL);
    expect_written(KVR_ENCODING_MAP, "['BlockRemoved']", NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_every_field_of_a_map_in_any_order),
        cmocka_unit_test(reads_arrays_of_every_length),
        cmocka_unit_test(reads_each_releases_offload_and_hybrid_stores),
        cmocka_unit_test(brings_every_form_of_hash_to_64_bits),
        cmocka_unit_test(finds_the_salt_in_each_producers_form),
        cmocka_unit_test(marks_blocks_that_cover_more_than_text),
        cmocka_unit_test(turns_both_forms_of_eagle_into_lookahead),
        cmocka_unit_test(reads_other_producers),
        cmocka_unit_test(a_bad_event_names_its_field_and_costs_no_other),
        cmocka_unit_test(an_event_takes_nothing_from_the_one_whose_shape_it_has),
        cmocka_unit_test(refuses_what_is_no_batch),
        cmocka_unit_test(refuses_what_is_past_a_limit),
        cmocka_unit_test(gives_back_what_a_giant_message_took),
        cmocka_unit_test(every_token_reader_takes_what_the_writer_wrote),
        cmocka_unit_test(writes_the_bytes_that_vllm_would),
        cmocka_unit_test(an_array_never_says_more_than_its_event),
    };
    decoder = kvr_decoder_new();
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kvr_decoder_free(decoder);
    kvr_buf_free(&payload);
    return failed;
}
