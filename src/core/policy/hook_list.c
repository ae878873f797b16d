#include "core/policy/hook_list.h"

#include <string.h>

const kvr_hook_spec kvr_hook_list[KVR_ALL_HOOKS] = {
    [KVR_HOOK_GATE] = {"gate", "gate.lua"},      [KVR_HOOK_KEY] = {"key", "key.lua"},
    [KVR_HOOK_GROUP] = {"group", "key.lua"},     [KVR_HOOK_WEIGHT] = {"weight", "weight.lua"},
    [KVR_HOOK_SCORE] = {"score", "score.lua"},   [KVR_HOOK_PICK] = {"pick", "score.lua"},
    [KVR_HOOK_FINISH] = {"finish", "score.lua"}, [KVR_HOOK_START] = {"start", "score.lua"},
    [KVR_HOOK_SPLIT] = {"split", "score.lua"},   [KVR_HOOK_ACCEPT] = {"accept", "request.lua"},
    [KVR_HOOK_DONE] = {"done", "request.lua"},   [KVR_HOOK_HOLD] = {"hold", "queue.lua"},
    [KVR_HOOK_ORDER] = {"order", "queue.lua"},
};

bool kvr_hook_opens_file(kvr_hook_id hook) {
    return hook == 0 || strcmp(kvr_hook_list[hook].file, kvr_hook_list[hook - 1].file) != 0;
}

const char *kvr_hook_name(kvr_hook hook) {
    return (size_t)hook < KVR_HOOK_COUNT ? kvr_hook_list[hook].name : "unknown";
}
