/* Reading what each engine says about itself. */
#include <stdio.h>

#include "core/base/text.h"
#include "fleet/engines/traits.h"
#include "support/unit.h"

static kvr_facts read_route(const kvr_engine_traits *traits, const char *host, const char *reply) {
    kvr_facts facts = {0};
    kvr_error error;
    assert_int_equal(traits->facts_routes[0].read(&facts, kvr_text_of(reply), host, &error),
                     KVR_OK);
    return facts;
}

static kvr_facts read_models(const char *reply) {
    kvr_facts facts = {0};
    assert_int_equal(kvr_facts_read_models(&facts, kvr_text_of(reply), "a", NULL), KVR_OK);
    return facts;
}

TEST(vllm_endpoints_become_ones_to_dial) {
    static const struct {
        const char *host, *reported, *dialled;
        bool may_connect_out;
    } cases[] = {
        {"a", "tcp://*:5557", "tcp://a:5557", false},
        {"::1", "tcp://[::]:5557", "tcp://[::1]:5557", false},
        {"a", "ipc:///run/kv", "ipc:///run/kv", false},
        {"a", "tcp://10.1.2.3:41234", "tcp://10.1.2.3:41234", true},
        {"a", "tcp://[fd00::7]:41234", "tcp://[fd00::7]:41234", true},
        {"localhost", "tcp://127.0.0.1:41234", "tcp://127.0.0.1:41234", true},
        {"a", "tcp://127.0.0.1:5557", NULL, true},
        {"a", "tcp://*:0", NULL, false},
        {"a", "inproc://events", NULL, false},
    };
    for (size_t i = 0; i < KVR_COUNT(cases); i++) {
        char reply[200];
        snprintf(reply, sizeof reply, "{\"3\":{\"endpoint\":\"%s\"}}", cases[i].reported);
        kvr_facts facts = read_route(&kvr_vllm_traits, cases[i].host, reply);
        const char *dialled = facts.ranks.items[0].endpoint;
        assert_string_equal(dialled ? dialled : "none",
                            cases[i].dialled ? cases[i].dialled : "none");
        assert_int_equal(facts.connects_out, cases[i].may_connect_out);
        kvr_facts_free(&facts);
    }
}

TEST(only_vllms_python_frontend_counts_ranks_locally) {
    kvr_facts python = read_models("{\"data\":[{\"id\":\"m\",\"owned_by\":\"vllm\"}]}");
    kvr_facts rust = read_models("{\"data\":[{\"id\":\"m\",\"owned_by\":\"vllm-frontend-rs\"}]}");
    for (uint32_t rank = 4; rank < 6; rank++) {
        kvr_facts_rank(&python, rank);
        kvr_facts_rank(&rust, rank);
    }
    assert_int_equal(kvr_facts_header_rank(&python, 5), 1);
    assert_int_equal(kvr_facts_header_rank(&rust, 5), 5);
    assert_true(kvr_traits_of(&rust)->checks_model_name);
    kvr_facts_free(&python);
    kvr_facts_free(&rust);
}

TEST(tokenize_is_faithful_by_engine_and_model) {
    kvr_facts vllm = read_models("{\"data\":[{\"id\":\"m\",\"owned_by\":\"vllm\"}]}");
    kvr_facts oss = read_models(
        "{\"data\":[{\"id\":\"prod\",\"root\":\"openai/GPT-OSS-20b\",\"owned_by\":\"vllm\"}]}");
    kvr_facts sglang = read_models("{\"data\":[{\"id\":\"gpt-oss\",\"owned_by\":\"sglang\"}]}");
    assert_true(kvr_facts_tokenize_is_faithful(&vllm, KVR_PROMPT_CHAT));
    assert_false(kvr_facts_tokenize_is_faithful(&vllm, KVR_PROMPT_CHAT | KVR_PROMPT_REASONING));
    assert_false(kvr_facts_tokenize_is_faithful(&oss, KVR_PROMPT_CHAT));
    assert_true(kvr_facts_tokenize_is_faithful(&oss, 0));
    assert_true(kvr_facts_tokenize_is_faithful(&sglang, KVR_PROMPT_CHAT | KVR_PROMPT_REASONING));
    assert_false(kvr_facts_tokenize_is_faithful(&sglang, KVR_PROMPT_EXTRAS));
    kvr_facts_free(&vllm);
    kvr_facts_free(&oss);
    kvr_facts_free(&sglang);
}

TEST(sglang_endpoint_with_a_host_is_not_dialled) {
    kvr_facts facts = read_route(&kvr_sglang_traits, "a",
                                 "{\"kv_events\":{\"endpoint_host\":\"router\","
                                 "\"endpoint_port_base\":5557,\"dp_size\":2}}");
    assert_int_equal(facts.ranks.count, 2);
    assert_null(facts.ranks.items[1].endpoint);
    assert_true(facts.connects_out);
    kvr_facts_free(&facts);
}

TEST(sglang_attention_ranks_are_ranks) {
    kvr_facts facts = read_route(&kvr_sglang_traits, "a",
                                 "{\"attn_dp_size\":4,\"dp_size\":1,\"kv_events\":null,"
                                 "\"disaggregation_mode\":\"null\"}");
    assert_int_equal(facts.ranks.count, 4);
    assert_int_equal(facts.role, KVR_ROLE_BOTH);
    kvr_facts_free(&facts);
}

TEST(sglang_says_its_role_and_bootstrap_port) {
    kvr_facts facts = read_route(&kvr_sglang_traits, "a",
                                 "{\"dp_size\":1,\"disaggregation_mode\":\"prefill\","
                                 "\"disaggregation_bootstrap_port\":9001}");
    assert_int_equal(facts.role, KVR_ROLE_PREFILL);
    assert_int_equal(facts.bootstrap_port, 9001);
    kvr_facts_free(&facts);
}

#define LORA(running, waiting, time)                                                               \
    "vllm:lora_requests_info{max_lora=\"2\",running_lora_adapters=\"" running                      \
    "\",waiting_lora_adapters=\"" waiting "\"} " time "\n"

TEST(the_adapters_on_the_gpu_are_the_last_used) {
    kvr_engine_load load = {0};
    kvr_engine_load_read(&load, kvr_text_of(LORA("", "", "50") LORA("a", "", "40")
                                                LORA("a,old", "", "10") LORA("", "b", "30")));
    assert_true(kvr_engine_load_has_adapter(&load, kvr_text_of("a")));
    assert_true(kvr_engine_load_has_adapter(&load, kvr_text_of("b")));
    assert_false(kvr_engine_load_has_adapter(&load, kvr_text_of("old")));
    assert_false(kvr_engine_load_has_adapter(&load, kvr_text_of("never")));
    kvr_engine_load_free(&load);
}

static void write_selected(void *out, size_t selector, const uint64_t *dp_rank, double value) {
    kvr_buf_printf(out, "%zu/%d=%g ", selector, dp_rank ? (int)*dp_rank : -1, value);
}

TEST(selectors_match_whole_names_and_labels) {
    char *names[] = {"a:b", "c{why=\"x y\"}"};
    kvr_buf seen = {0};
    kvr_metrics_select(kvr_text_of("# TYPE a:b gauge\na:b -1.5 123\na:b_total 9\na 9\n\n"
                                   "a:b{engine=\"2\",note=\"} \\\"\"} 3\na:b{engine=\"2 4\n"
                                   "c{why=\"z\"} 9\nc{dp_rank=\"1\",why=\"x y\"} 5\nc NaN"),
                       &(kvr_metric_selectors){names, KVR_COUNT(names), 0}, write_selected, &seen);
    assert_string_equal(kvr_buf_string(&seen), "0/-1=-1.5 0/2=3 1/1=5 ");
    kvr_buf_free(&seen);
}

TEST(a_malformed_selector_is_refused) {
    const char *good[] = {"a", "vllm:x_y", "a{}", "a{b=\"c\",d=\"e,}\"}"};
    const char *bad[] = {"", "a b", "a-b", "{b=\"c\"}", "a{", "a{b=c}", "a{b=\"c\"", "a{b=\"c\"}x"};
    for (size_t i = 0; i < KVR_COUNT(good); i++) {
        assert_int_equal(kvr_metric_selector_check(good[i], NULL), KVR_OK);
    }
    for (size_t i = 0; i < KVR_COUNT(bad); i++) {
        assert_int_equal(kvr_metric_selector_check(bad[i], NULL), KVR_EINVAL);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(vllm_endpoints_become_ones_to_dial),
        cmocka_unit_test(only_vllms_python_frontend_counts_ranks_locally),
        cmocka_unit_test(tokenize_is_faithful_by_engine_and_model),
        cmocka_unit_test(sglang_endpoint_with_a_host_is_not_dialled),
        cmocka_unit_test(sglang_attention_ranks_are_ranks),
        cmocka_unit_test(sglang_says_its_role_and_bootstrap_port),
        cmocka_unit_test(the_adapters_on_the_gpu_are_the_last_used),
        cmocka_unit_test(selectors_match_whole_names_and_labels),
        cmocka_unit_test(a_malformed_selector_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
