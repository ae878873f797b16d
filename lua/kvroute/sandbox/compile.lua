-- Compiles one of a policy's files, and explains the syntax errors that other languages invite.

--- A pattern on the line at fault, and what to say.
local HINTS = {
  { "!=", "Lua writes != as ~=" },
  { "&&", "Lua writes && as `and`" },
  { "||", "Lua writes || as `or`" },
  { "[-+*/]=", "Lua has no += or the like; write x = x + 1" },
  { "^%s*//", "a comment starts with --" },
  { "^%s*#", "a comment starts with --" },
  { "//", "write a // b as math.floor(a / b)" },
  { "![%a(]", "Lua writes ! as `not`" },
  { "\194\160", "the line has a no-break space" },
}

---@param text string
---@param number? number
---@return string # empty, or a hint that starts with "; "
local function hint_for(text, number)
  local at = 0
  for line in text:gmatch("([^\n]*)\n?") do
    at = at + 1
    for _, hint in ipairs(at == number and HINTS or {}) do
      if line:find(hint[1]) then
        return "; " .. hint[2]
      end
    end
  end
  return ""
end

--- Raises "file:line: what".
---@param file string
---@param text string
---@param globals table
---@return function
return function(file, text, globals)
  if text:find("^\255\254") or text:find("^\254\255") then
    error(file .. ":1: the file is in UTF-16; save it as UTF-8", 0)
  elseif text:find("^\27") then
    error(file .. ":1: the file starts with an escape character; it must be Lua source text", 0)
  end
  local chunk, message = load(text, "@" .. file, "t", globals)
  if not chunk then
    message = tostring(message)
    local number = tonumber(message:match(":(%d+): "))
    error((number and "" or file .. ":1: ") .. message .. hint_for(text, number), 0)
  end
  return chunk
end
