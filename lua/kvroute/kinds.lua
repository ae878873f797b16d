-- Checked conversions between Lua values and the fields of the C API's structs.

local ffi = require("ffi")
local misuse = require("kvroute.misuse")

--- `put` returns what to store, or raises. Whatever that points to goes in `keep`.
---@class kvroute.Kind
---@field put fun(value: any, name: string, keep: any[]): any
---@field get fun(value: any): any

--- A field that is spread over several of its struct's, such as a pointer and a count.
---@class kvroute.Compound
---@field write fun(struct: any, value: any, name: string, keep: any[])
---@field read fun(struct: any): any

---@alias kvroute.Schema table<string, kvroute.Kind|kvroute.Compound>

local EXACT = 2 ^ 53

local kinds = {}

local function same(value)
  return value
end

---@param wanted string
---@param accepts fun(value: any): boolean
---@param get? fun(value: any): any
---@return kvroute.Kind
local function scalar(wanted, accepts, get)
  return {
    put = function(value, name)
      if not accepts(value) then
        misuse.wrong(name, wanted, value)
      end
      return value
    end,
    get = get or same,
  }
end

---@param value any
---@param limit number
---@return boolean
local function is_whole(value, limit)
  return type(value) == "number" and value >= 0 and value < limit and value % 1 == 0
end

--- A Lua number where that is exact, and else the boxed integer.
local function narrow(value)
  return value < EXACT and tonumber(value) or value
end

kinds.boolean = scalar("true or false", function(value)
  return type(value) == "boolean"
end)

--- NaN reads as nil.
kinds.number = scalar("a number", function(value)
  return type(value) == "number"
end, function(value)
  return value == value and value or nil
end)

kinds.u32 = scalar("a whole number from 0 to 2^32 - 1", function(value)
  return is_whole(value, 2 ^ 32)
end)

kinds.u64 = scalar("a whole number below 2^53, or a 64-bit one such as 1ULL", function(value)
  return is_whole(value, EXACT) or ffi.istype("uint64_t", value) or ffi.istype("int64_t", value)
end, narrow)

kinds.i64 = scalar("a whole number", function(value)
  return ffi.istype("int64_t", value)
    or is_whole(type(value) == "number" and math.abs(value), EXACT)
end, tonumber)

--- A `const char *`.
---@type kvroute.Kind
kinds.string = {
  put = function(value, name, keep)
    keep[#keep + 1] = type(value) == "string" and value or misuse.wrong(name, "a string", value)
    return value
  end,
  get = function(value)
    return value ~= nil and ffi.string(value) or nil
  end,
}

---@type kvroute.Kind
kinds.text = {
  put = function(value, name, keep)
    return ffi.new("kvr_text", kinds.string.put(value, name, keep), #value)
  end,
  get = function(value)
    return value.data ~= nil and ffi.string(value.data, value.size) or nil
  end,
}

--- A C enum that counts from 0.
---@param names string[]
---@return kvroute.Kind
function kinds.enum(names)
  local numbers = {}
  for i, name in ipairs(names) do
    numbers[name] = i - 1
  end
  return {
    put = function(value, name)
      return numbers[value] or misuse.wrong(name, "one of " .. table.concat(names, ", "), value)
    end,
    get = function(value)
      return names[tonumber(value) + 1]
    end,
  }
end

--- A fixed C array, as a table with a name for each element.
---@param names string[]
---@param kind kvroute.Kind
---@return kvroute.Kind
function kinds.named(names, kind)
  local known = {}
  for _, name in ipairs(names) do
    known[name] = true
  end
  return {
    put = function(value, name, keep)
      misuse.check_keys(name, value, known)
      local list = {}
      for i, key in ipairs(names) do
        list[i] = kind.put(value[key] or 0, name .. "." .. key, keep)
      end
      return list
    end,
    get = function(array)
      local result = {}
      for i, key in ipairs(names) do
        result[key] = kind.get(array[i - 1])
      end
      return result
    end,
  }
end

---@param struct any
---@param schema kvroute.Schema
---@param values any
---@param name string
---@param keep any[]
---@return any struct
function kinds.fill(struct, schema, values, name, keep)
  for key, value in pairs(misuse.check_keys(name, values, schema)) do
    local field = schema[key]
    if field.write then
      field.write(struct, value, name .. "." .. key, keep)
    else
      struct[key] = field.put(value, name .. "." .. key, keep)
    end
  end
  return struct
end

---@param ctype string
---@param schema kvroute.Schema
---@return kvroute.Kind
function kinds.struct(ctype, schema)
  return {
    put = function(values, name, keep)
      return kinds.fill(ffi.new(ctype), schema, values, name, keep)
    end,
    get = function(struct)
      local values = {}
      for key, field in pairs(schema) do
        if field.read then
          values[key] = field.read(struct)
        else
          values[key] = field.get(struct[key])
        end
      end
      return values
    end,
  }
end

--- A struct that starts with its own size.
---@param ctype string
---@param schema kvroute.Schema
---@return kvroute.Kind
function kinds.sized(ctype, schema)
  return {
    put = function(values, name, keep)
      local struct = ffi.new(ctype, { size = ffi.sizeof(ctype) })
      return kinds.fill(struct, schema, values, name, keep)
    end,
    get = kinds.struct(ctype, schema).get,
  }
end

--- Adds fields of one kind to a schema.
---@param schema kvroute.Schema
---@param kind kvroute.Kind
---@param names string
---@return kvroute.Schema
function kinds.with_fields(schema, kind, names)
  for name in names:gmatch("%S+") do
    schema[name] = kind
  end
  return schema
end

---@param kind kvroute.Kind
---@param pointer any
---@param count integer
---@return any[]
function kinds.get_list(kind, pointer, count)
  local list = {}
  for i = 1, count do
    list[i] = kind.get(pointer[i - 1])
  end
  return list
end

---@param kind kvroute.Kind
---@param ctype string
---@param list any
---@param name string
---@param keep any[]
---@return any array
function kinds.put_list(kind, ctype, list, name, keep)
  if type(list) ~= "table" or (#list == 0 and next(list) ~= nil) then
    misuse.wrong(name, "a list", list)
  end
  local array, item = ffi.new(ctype .. "[?]", #list), "an item of " .. name
  for i = 1, #list do
    array[i - 1] = kind.put(list[i], item, keep)
  end
  keep[#keep + 1] = array
  return array
end

--- A pointer and its count, as a list.
---@param kind kvroute.Kind
---@param ctype string of an element
---@param pointer string
---@param count string
---@return kvroute.Compound
function kinds.list(kind, ctype, pointer, count)
  return {
    write = function(struct, list, name, keep)
      struct[pointer], struct[count] = kinds.put_list(kind, ctype, list, name, keep), #list
    end,
    read = function(struct)
      return struct[pointer] ~= nil and kinds.get_list(kind, struct[pointer], struct[count]) or nil
    end,
  }
end

--- A field that counts only if its flag is set, and is otherwise nil.
---@param kind kvroute.Kind
---@param field string
---@param flag string
---@return kvroute.Compound
function kinds.flagged(kind, field, flag)
  return {
    write = function(struct, value, name, keep)
      struct[field], struct[flag] = kind.put(value, name, keep), true
    end,
    read = function(struct)
      return struct[flag] and kind.get(struct[field]) or nil
    end,
  }
end

--- A pointer to structs of a name and a value, and its count, as a table from name to value.
---@param item { ctype: string, key: string, value: string }
---@param key_kind kvroute.Kind
---@param value_kind kvroute.Kind
---@param pointer string
---@param count string
---@return kvroute.Compound
function kinds.map(item, key_kind, value_kind, pointer, count)
  local pair = kinds.struct(item.ctype, { [item.key] = key_kind, [item.value] = value_kind })
  local list = kinds.list(pair, item.ctype, pointer, count)
  return {
    write = function(struct, map, name, keep)
      local items = {}
      for key, value in pairs(type(map) == "table" and map or misuse.wrong(name, "a table", map)) do
        items[#items + 1] = { [item.key] = key, [item.value] = value }
      end
      list.write(struct, items, name, keep)
    end,
    read = function(struct)
      local map = {}
      for _, entry in ipairs(list.read(struct) or {}) do
        map[entry[item.key]] = entry[item.value]
      end
      return map
    end,
  }
end

--- What each argument points to. It lives as long as the argument does.
local kept = setmetatable({}, { __mode = "k" })

--- Converts an argument of a C function.
---@param kind kvroute.Kind
---@param value any
---@param name string
---@return any
function kinds.argument(kind, value, name)
  local keep = {}
  local result = kind.put(value, name, keep)
  if type(result) == "cdata" then
    kept[result] = keep
  end
  return result
end

return kinds
