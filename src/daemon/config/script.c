/* Reads a configuration's table into its struct, and says where an error is. */
#include "daemon/config/script.h"

#include <ctype.h>
#include <lua.h>
#include <math.h>
#include <stdio.h>

#include "core/base/cut.h"
#include "core/base/status.h"

/* The value in hand is always on top of the Lua stack. A failure leaves the stack, `path`, `key`
 * and `value` as they were at the error. */
typedef struct {
    lua_State *lua;
    kvr_config *config;
    kvr_buf path; /* such as "workers[2].labels.zone" */
    kvr_text key;
    kvr_text value;
    char digits[32];
    kvr_error cause;
} reader;

typedef kvr_status (*entry_reader)(reader *in, const void *fields, void *object, kvr_text key);

static kvr_value top_value(reader *in) {
    kvr_value value = {KVR_VALUE_OTHER, kvr_text_of("a function")};
    if (lua_type(in->lua, -1) == LUA_TSTRING) {
        value.type = KVR_VALUE_STRING;
        value.text.data = lua_tolstring(in->lua, -1, &value.text.size);
    } else if (lua_type(in->lua, -1) == LUA_TNUMBER) {
        /* Past 2^53 Lua has already rounded it, and the exponent keeps it from passing as whole. */
        double number = lua_tonumber(in->lua, -1);
        bool whole = number == floor(number) && fabs(number) < 0x1p53;
        snprintf(in->digits, sizeof in->digits, whole ? "%.0f" : "%.15g", number);
        value = (kvr_value){KVR_VALUE_NUMBER, kvr_text_of(in->digits)};
    } else if (lua_isboolean(in->lua, -1)) {
        bool on = lua_toboolean(in->lua, -1);
        value = (kvr_value){KVR_VALUE_BOOL, kvr_text_of(on ? "true" : "false")};
    } else if (lua_istable(in->lua, -1)) {
        value.text = kvr_text_of("a table");
    }
    in->value = value.type == KVR_VALUE_OTHER ? (kvr_text){0} : value.text;
    return value;
}

static bool key_is_position(lua_State *lua, size_t most) {
    double key = lua_type(lua, -2) == LUA_TNUMBER ? lua_tonumber(lua, -2) : 0;
    return key >= 1 && key <= (double)most && key == floor(key);
}

/* Reads the named entries of the table on top, and passes over its first `listed` items. */
static kvr_status read_entries(reader *in, size_t listed, entry_reader read, const void *fields,
                               void *object) {
    size_t mark = in->path.size;
    kvr_text outer = in->key;
    for (lua_pushnil(in->lua); lua_next(in->lua, -2); lua_pop(in->lua, 1)) {
        if (key_is_position(in->lua, listed)) {
            continue;
        }
        if (lua_type(in->lua, -2) != LUA_TSTRING) {
            top_value(in);
            return kvr_fail(&in->cause, KVR_EINVAL, "an entry has no name; write NAME = VALUE");
        }
        in->key.data = lua_tolstring(in->lua, -2, &in->key.size);
        kvr_buf_printf(&in->path, "%s%.64s", mark ? "." : "", in->key.data);
        kvr_status status = read(in, fields, object, in->key);
        if (status != KVR_OK) {
            return status;
        }
        in->path.size = mark;
        in->key = outer;
        in->value = (kvr_text){0};
    }
    return KVR_OK;
}

static kvr_status read_scalar(reader *in, const void *field, void *object, kvr_text key) {
    kvr_value value = top_value(in);
    if (object == in->config) {
        return kvr_field_set(field, object, key, value, &in->cause);
    }
    if (value.type == KVR_VALUE_STRING && kvr_text_is(in->key, "instance_id")) {
        value.type = KVR_VALUE_WORD; /* a Lua number cannot hold all 64 bits */
    }
    return kvr_spec_assign(object, field, key, value, &in->cause);
}

static kvr_status read_member(reader *in, const void *fields, void *object, kvr_text name);

/* A worker is a SPEC, or a table of fields that may start with one. */
static kvr_status read_spec(reader *in, kvr_specs *list) {
    kvr_spec spec = {.origin = KVR_ORIGIN_CONFIG};
    kvr_status status = KVR_OK;
    bool is_table = lua_istable(in->lua, -1);
    if (is_table) {
        lua_rawgeti(in->lua, -1, 1);
    } else {
        lua_pushvalue(in->lua, -1);
    }
    if (lua_type(in->lua, -1) == LUA_TSTRING) {
        status = kvr_spec_parse(&spec, top_value(in).text, &in->cause);
    } else if (!lua_isnil(in->lua, -1)) {
        kvr_text found = top_value(in).text;
        status = kvr_fail(&in->cause, KVR_EINVAL, "expected a URL or a table of fields, found %.*s",
                          KVR_TEXT_ARG(found));
    }
    lua_pop(in->lua, 1);
    if (status == KVR_OK && is_table) {
        status = read_entries(in, 1, read_member, &kvr_spec_fields, &spec);
    }
    if (status == KVR_OK) {
        status = kvr_config_add_spec(in->config, list, &spec, &in->cause);
    }
    kvr_spec_free(&spec);
    return status;
}

/* False if the table on top has a hole or a named entry. */
static bool count_items(lua_State *lua, size_t *count) {
    size_t length = lua_objlen(lua, -1);
    *count = 0;
    for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1)) {
        *count += key_is_position(lua, length) ? 1 : length + 1;
    }
    return *count == length;
}

static kvr_status read_list(reader *in, const kvr_field *field) {
    size_t count;
    if (!lua_istable(in->lua, -1) || !count_items(in->lua, &count)) {
        return kvr_fail(&in->cause, KVR_EINVAL,
                        "expected a list with no nil in it, as in %s = { \"http://a:8000\" }",
                        field->name);
    }
    size_t mark = in->path.size;
    kvr_specs *specs = kvr_config_specs(in->config, field);
    for (size_t i = 1; i <= count; i++) {
        kvr_buf_printf(&in->path, "[%zu]", i);
        lua_rawgeti(in->lua, -1, (int)i);
        kvr_status status =
            specs ? read_spec(in, specs) : read_scalar(in, field, in->config, (kvr_text){0});
        if (status != KVR_OK) {
            return status;
        }
        lua_pop(in->lua, 1);
        in->path.size = mark;
    }
    return KVR_OK;
}

static kvr_status read_member(reader *in, const void *fields, void *object, kvr_text name) {
    const kvr_field *field = kvr_fields_find(*(const kvr_fields *)fields, name, &in->cause);
    if (!field) {
        top_value(in);
        return KVR_EINVAL;
    }
    if (field->type == KVR_FIELD_LIST) {
        return read_list(in, field);
    }
    if (field->type == KVR_FIELD_MAP && lua_istable(in->lua, -1)) {
        return read_entries(in, 0, read_scalar, field, object);
    }
    return read_scalar(in, field, object, (kvr_text){0});
}

static bool in_name(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

static bool has_word(kvr_text line, kvr_text word) {
    const char *end = line.data + line.size;
    const char *at = line.data;
    while (word.size > 0 && (at = memmem(at, (size_t)(end - at), word.data, word.size))) {
        if ((at == line.data || !in_name(at[-1])) &&
            (at + word.size == end || !in_name(at[word.size]))) {
            return true;
        }
        at++;
    }
    return false;
}

/* The one line that has both words outside a comment, or else 0. Lua keeps no lines for tables. */
static size_t find_line(kvr_text source, kvr_text a, kvr_text b) {
    size_t found = 0;
    char line_end = memchr(source.data, '\n', source.size) ? '\n' : '\r';
    for (size_t number = 1; source.data; number++) {
        kvr_text line = kvr_text_cut(&source, line_end);
        const char *comment = memmem(line.data, line.size, "--", 2);
        line.size = comment ? (size_t)(comment - line.data) : line.size;
        if (has_word(line, a) && has_word(line, b)) {
            if (found) {
                return 0;
            }
            found = number;
        }
    }
    return found;
}

static void describe(reader *in, const char *path, kvr_text source, kvr_error *error) {
    const char *where = kvr_buf_string(&in->path);
    bool in_list = in->path.size > 0 && where[in->path.size - 1] == ']';
    kvr_text clue = in_list || !in->key.data ? in->value : in->key;
    size_t line = find_line(source, clue, clue);
    line = line ? line : find_line(source, clue, in->value);
    char number[24] = "";
    if (line) {
        snprintf(number, sizeof number, ":%zu", line);
    }
    kvr_error_set(error, "%s%s: %s%s%s", path, number, where, *where ? ": " : "",
                  in->cause.message);
}

kvr_status kvr_script_read(kvr_config *config, const char *path, kvr_text source,
                           kvr_error *error) {
    reader in = {.lua = kvr_script_run(path, source, error), .config = config};
    if (!in.lua) {
        return KVR_EINVAL;
    }
    kvr_status status = read_entries(&in, 0, read_member, &kvr_config_fields, config);
    if (status != KVR_OK) {
        describe(&in, path, source, error);
    }
    kvr_buf_free(&in.path);
    kvr_script_close(in.lua);
    return status;
}
