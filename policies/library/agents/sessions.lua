-- The conversations that each worker expects back, recognised by their hits and not by any id.

local KEEP_S_PER_TOKEN = 0.3e-3 -- a longer context is waited for longer: 15 s for 50,000 tokens
local RETURN_S_PER_TOKEN = 1e-3 -- a session that came back this soon is expected back again
local RECENT_REQUESTS = 200 -- over which the wait in the queue is averaged
local BLOCK_TOKENS = 512 -- at least the engine's block, by which a hit can fall short
local MEMORY_S = 60 -- for this much longer, its next turn is still recognised
local MOST_TURNS = 256 -- remembered for each worker

---@class agents.Turn
---@field prompt_tokens number
---@field tokens number with the answer
---@field kept_tokens number 0 for a first turn, since most requests never return
---@field until_s number how long those are kept
---@field due_s number by when its next turn must come, for that one's to be kept

local sessions = {}

---@type table<kvroute.Worker, agents.Turn[]>
local turns = setmetatable({}, { __mode = "k" })
local NONE = {}
local mean_wait_s = 0

--- The memory to leave free for them.
---@param worker kvroute.Worker
---@param now_s number
---@return number
function sessions.kept_tokens(worker, now_s)
  local list, tokens = turns[worker] or NONE, 0
  for i = 1, #list do
    tokens = tokens + (now_s < list[i].until_s and list[i].kept_tokens or 0)
  end
  return tokens
end

--- The position of the remembered turn that a request with this hit continues.
---@param worker kvroute.Worker
---@param hit_tokens number
---@return integer?
function sessions.find(worker, hit_tokens)
  local list = turns[worker] or NONE
  for i = #list, 1, -1 do
    if list[i].prompt_tokens - BLOCK_TOKENS < hit_tokens and hit_tokens <= list[i].tokens then
      return hit_tokens > 0 and i or nil
    end
  end
end

--- Forgets the turn that a request continues. Returns whether it came in time.
---@param worker kvroute.Worker
---@param request kvroute.Request
---@return boolean
function sessions.resume(worker, request)
  mean_wait_s = mean_wait_s + (request.waited_s - mean_wait_s) / RECENT_REQUESTS
  local position = sessions.find(worker, worker.credit_tokens)
  return position ~= nil and request.time_s < table.remove(turns[worker], position).due_s
end

---@param worker kvroute.Worker
---@param outcome kvroute.Outcome
---@param resumed boolean
function sessions.pause(worker, outcome, resumed)
  local list, now_s = turns[worker] or {}, outcome.time_s
  while list[1] and (#list >= MOST_TURNS or list[1].until_s + MEMORY_S <= now_s) do
    table.remove(list, 1)
  end
  local tokens = outcome.prompt_tokens + (outcome.output_tokens or 0)
  -- An evicted session would also wait in the queue, so a long queue makes it dearer to lose.
  -- But keeping lengthens the queue in turn, so without a cap new requests would starve.
  local return_s = RETURN_S_PER_TOKEN * outcome.prompt_tokens
  local keep_s = math.min(KEEP_S_PER_TOKEN * outcome.prompt_tokens + mean_wait_s, return_s)
  list[#list + 1] = {
    prompt_tokens = outcome.prompt_tokens,
    tokens = tokens,
    kept_tokens = resumed and tokens or 0,
    until_s = now_s + keep_s,
    due_s = now_s + return_s,
  }
  turns[worker] = list
end

return sessions
