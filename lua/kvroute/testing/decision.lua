-- A routing decision that prints as the table of its candidates.

---@class kvroute.TestDecision: kvroute.Decision
---@field instance_id? integer of the chosen worker
local Decision = {}

--- Each column's field, and whether it is shown even when it is all zero or unknown.
local COLUMNS = {
  { "instance_id", always = true },
  { "score", always = true },
  { "credit_tokens", always = true },
  { "gpu_tokens" },
  { "cpu_tokens" },
  { "disk_tokens" },
  { "external_tokens" },
  { "guessed_tokens" },
  { "active_requests", always = true },
  { "active_tokens" },
  { "pending_prefill_tokens" },
  { "capacity_tokens" },
  { "evicted_age_s" },
  { "engine_running" },
  { "engine_waiting" },
  { "engine_kv_usage" },
}

---@param candidates table[]
---@param field string
---@return string[] cells the heading first
---@return boolean informative
local function column_of(candidates, field)
  local cells, informative = { field }, false
  for i, candidate in ipairs(candidates) do
    local value = candidate[field]
    cells[i + 1] = type(value) == "number" and ("%.8g"):format(value)
      or (field == "score" and "excluded" or tostring(value))
    informative = informative or (value or 0) ~= 0
  end
  return cells, informative
end

---@param lines string[]
---@param cells string[]
local function append_column(lines, cells)
  local width = 0
  for _, cell in ipairs(cells) do
    width = math.max(width, #cell)
  end
  for i, cell in ipairs(cells) do
    lines[i] = lines[i] .. (" "):rep(width - #cell + 2) .. cell
  end
end

---@return string
function Decision:__tostring()
  if #self.candidates == 0 then
    return self.held and "it is held" or ("it was refused with %q"):format(self.refusal)
  end
  local lines = { " " }
  for i, candidate in ipairs(self.candidates) do
    lines[i + 1] = candidate == self.chosen and ">" or " "
  end
  for _, column in ipairs(COLUMNS) do
    local cells, informative = column_of(self.candidates, column[1])
    if informative or column.always then
      append_column(lines, cells)
    end
  end
  local outcome = self.chosen and "went to worker " .. tostring(self.instance_id)
    or self.held and "is held"
    or ("was refused with %q"):format(self.refusal)
  return ("a prompt of %d tokens %s\n%s"):format(self.prompt_tokens, outcome,
    table.concat(lines, "\n"))
end

---@param decision table a kvroute.Decision
---@return kvroute.TestDecision
function Decision.wrap(decision)
  decision.instance_id = decision.chosen and decision.chosen.instance_id
  return setmetatable(decision, Decision)
end

return Decision
