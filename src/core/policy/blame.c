#include "core/policy/blame.h"

#include "core/base/array.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/policy/natives.h"

enum { MAX_LEVELS = 32 };

/* A line of the sandbox would mean nothing to a policy's author. */
static const char *without_sandbox_location(const char *message) {
    const char *space = strchr(message, ' ');
    return space && kvr_text_starts(kvr_text_of(message), KVR_SANDBOX_CHUNK) ? space + 1 : message;
}

static bool has_location(const char *message) {
    const char *mark = strstr(message, ".lua:");
    return mark && mark < message + strcspn(message, " ");
}

static bool find_policy_line(lua_State *lua, lua_Debug *call) {
    for (int level = 0; level < MAX_LEVELS && lua_getstack(lua, level, call); level++) {
        if (lua_getinfo(lua, "Sl", call) && call->source[0] == '@' && call->currentline > 0) {
            return true;
        }
    }
    return false;
}

/* Other undefined globals raise an error when they are read. Withheld ones read as nil. */
static const char *hint_for(const char *message) {
    bool withheld = strstr(message, " global '") && strstr(message, "(a nil value)");
    return withheld ? "; policies have only math, string, table, bit and kvroute, "
                      "with kvroute.now() for the time and kvroute.log() for output"
                    : "";
}

void kvr_blame(lua_State *lua, const char *message, const char *location, kvr_error *failure) {
    message = without_sandbox_location(message);
    lua_Debug call;
    if (has_location(message)) {
        kvr_error_set(failure, "%s%s", message, hint_for(message));
    } else if (find_policy_line(lua, &call)) {
        kvr_error_set(failure, "%s:%d: %s", call.short_src, call.currentline, message);
    } else {
        kvr_error_set(failure, "%s: %s", location, message);
    }
}

bool kvr_is_about_nil(const kvr_error *failure) {
    static const char *const phrases[] = {"a nil value", "with nil",     "nil with",    "got nil",
                                          "not nil",     "index is nil", "returned nil"};
    bool found = false;
    for (size_t i = 0; i < KVR_COUNT(phrases); i++) {
        found = found || strstr(failure->message, phrases[i]);
    }
    return found && !hint_for(failure->message)[0] && !strstr(failure->message, "attempt to call");
}
