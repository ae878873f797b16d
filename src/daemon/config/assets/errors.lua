-- Errors in a configuration's text that Lua passes over, or describes poorly.

local errors = {}

local LOOKALIKES = {
  ["\194\160"] = "a no-break space",
  ["\226\128\152"] = "a curly quote",
  ["\226\128\156"] = "a curly quote",
}

---@param source string
---@param position integer
---@return integer
local function line_at(source, position)
  return select(2, source:sub(1, position):gsub("\r\n?", "\n"):gsub("\n", "")) + 1
end

--- The position after the string or comment that starts at `at`, or nil if none does.
---@param source string
---@param at integer
---@return integer?
local function skip_text(source, at)
  local level = source:match("^%-%-%[(=*)%[", at) or source:match("^%[(=*)%[", at)
  if level then
    return (select(2, source:find("]" .. level .. "]", at, true)) or #source) + 1
  end
  local quote = source:match("^['\"]", at)
  if not quote then
    return source:match("^%-%-[^\r\n]*()", at)
  end
  repeat
    local stop = source:find("[\\" .. quote .. "]", at + 1) or #source
    local escaped = source:sub(stop, stop) == "\\"
    at = escaped and stop + 1 or stop
  until not escaped or at >= #source
  return at + 1
end

--- Yields the position and text of each name and each other byte, outside strings and comments.
---@param source string
---@return fun(): integer?, string?
local function words(source)
  local from = 1
  return function()
    for at in function() return (source:find("%S", from)) end do
      local after = skip_text(source, at)
      local word = not after and source:match("^[%w_\128-\255]+", at) or source:sub(at, at)
      from = after or at + #word
      if not after or word ~= "-" then
        return at, word
      end
    end
  end
end

--- Lua keeps the last of two equal keys, and drops the first in silence.
---@param source string
---@return string? message
function errors.find_repeated_key(source)
  local open, previous = {}, nil ---@type (table<string, integer>|false)[], string?
  for at, word in words(source) do
    local keys = open[#open]
    if word == "{" or word == "(" then
      open[#open + 1] = word == "{" and {}
    elseif word == "}" or word == ")" then
      table.remove(open)
    elseif keys and (previous == "{" or previous == ",") and source:find("^[%w_]+%s*=[^=]", at) then
      if keys[word] then
        local lines = { line_at(source, at), word, line_at(source, keys[word]) }
        return (":%d: '%s' is set twice, first on line %d"):format(unpack(lines))
      end
      keys[word] = at
    end
    previous = word
  end
end

--- The likely cause of a file's failure to load or run, if that is plainer than Lua's message.
---@param source string
---@param message string
---@return string message
function errors.explain(source, message)
  if source:find("^\255\254") or source:find("^\254\255") then
    return "it is saved as UTF-16; save it as UTF-8"
  end
  local returns = false
  for at, word in words(source) do
    returns = returns or word == "return"
    for bytes, name in pairs(LOOKALIKES) do
      if word:find(bytes, 1, true) then
        return (":%d: there is %s here; type a plain one"):format(line_at(source, at), name)
      end
    end
  end
  if not returns and message:find(" near '", 1, true) then -- a syntax error
    return message .. "; it must be Lua that ends in return { ... }"
  end
  return message
end

return errors
