-- msgpack for specs. It shares nothing with the product's decoder, so each checks the other.
-- A table with a first item, or an empty one, is an array. Integers past 2^53 are 64-bit cdata.

local ffi = require("ffi")

local msgpack = {}

--- Stands for nil inside a table.
msgpack.NIL = setmetatable({}, { __tostring = function() return "nil" end })

local Raw = {}

--- A value that is encoded already.
function msgpack.raw(bytes)
  return setmetatable({ bytes }, Raw)
end

function msgpack.bin(bytes)
  return msgpack.raw("\xc4" .. string.char(#bytes) .. bytes)
end

--- The last `size` bytes of an integer, big-endian.
function msgpack.big_endian(value, size)
  return ffi.string(ffi.new("int64_t[1]", value), size):reverse()
end

--- The reverse, as a Lua number if that is exact.
function msgpack.number(bytes, signed)
  local value = ffi.new(signed and "int64_t[1]" or "uint64_t[1]")
  ffi.fill(value, 8, signed and bytes:byte() >= 0x80 and 0xff or 0)
  ffi.copy(value, bytes:reverse(), #bytes)
  return math.abs(tonumber(value[0])) < 2 ^ 53 and tonumber(value[0]) or value[0]
end

local function integer(value)
  if value < 0 then
    return "\xd3" .. msgpack.big_endian(value, 8)
  elseif value < 0x80 then
    return string.char(tonumber(value))
  end
  local form = value < 2 ^ 8 and 0 or value < 2 ^ 16 and 1 or value < 2 ^ 32 and 2 or 3
  return string.char(0xcc + form) .. msgpack.big_endian(value, 2 ^ form)
end

local function header(short_tag, short_limit, long_tag, size)
  return size < short_limit and string.char(short_tag + size)
    or string.char(long_tag) .. msgpack.big_endian(size, 4)
end

local function container(value)
  local parts = {}
  if value[1] ~= nil or next(value) == nil then
    for i, item in ipairs(value) do
      parts[i] = msgpack.encode(item)
    end
    return header(0x90, 16, 0xdd, #parts) .. table.concat(parts)
  end
  for key, item in pairs(value) do
    parts[#parts + 1] = msgpack.encode(key) .. msgpack.encode(item)
  end
  table.sort(parts)
  return header(0x80, 16, 0xdf, #parts) .. table.concat(parts)
end

function msgpack.encode(value)
  local kind = type(value)
  if kind == "cdata" or kind == "number" and value % 1 == 0 then
    return integer(value)
  elseif kind == "number" then
    return "\xcb" .. ffi.string(ffi.new("double[1]", value), 8):reverse()
  elseif kind == "string" then
    return header(0xa0, 32, 0xdb, #value) .. value
  elseif kind == "boolean" then
    return value and "\xc3" or "\xc2"
  elseif value == nil or value == msgpack.NIL then
    return "\xc0"
  end
  return getmetatable(value) == Raw and value[1] or container(value)
end

--- Reads the forms that the product writes.
function msgpack.decode(bytes)
  local at = 1
  local function take(size)
    at = at + size
    assert(at <= #bytes + 1, "the message is cut short")
    return bytes:sub(at - size, at - 1)
  end
  local read
  local function members(count, is_map)
    local result = {}
    for i = 1, count do
      local key = is_map and read() or i
      result[key] = read()
    end
    return result
  end
  function read()
    local tag = take(1):byte()
    if tag < 0x80 or tag >= 0xe0 then
      return tag < 0x80 and tag or tag - 256
    elseif tag < 0xc0 then
      return tag < 0xa0 and members(tag % 16, tag < 0x90) or take(tag % 32)
    elseif tag == 0xc0 then
      return msgpack.NIL
    elseif tag == 0xcb then
      return ffi.cast("const double *", take(8):reverse())[0]
    elseif tag >= 0xcc and tag <= 0xd3 then
      return msgpack.number(take(2 ^ (tag % 4)), tag >= 0xd0)
    elseif tag >= 0xd9 and tag <= 0xdb then
      return take(msgpack.number(take(2 ^ (tag - 0xd9))))
    end
    assert(tag >= 0xdc, ("cannot read the tag %#x"):format(tag))
    return members(msgpack.number(take(2 * 2 ^ (tag % 2))), tag >= 0xde)
  end
  local value = read()
  assert(at == #bytes + 1, "more bytes follow the value")
  return value
end

return msgpack
