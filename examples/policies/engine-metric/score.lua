-- Avoid an engine for a while after it has preempted a request, since its memory is full.
-- The router must be told to read the series: engine_metrics = { "vllm:num_preemptions_total" }

local SERIES = "vllm:num_preemptions_total"
local AVOID_S = 10

local WEAK = { __mode = "k" } -- so that they forget workers that leave
local counts, avoid_until = setmetatable({}, WEAK), setmetatable({}, WEAK)

local policy = {}

---@param worker kvroute.Worker
---@param now_s number
---@return boolean
local function is_calm(worker, now_s)
  return now_s >= (avoid_until[worker] or 0)
end

---@param workers kvroute.Worker[]
---@param request kvroute.Request
---@return kvroute.Worker?
function policy.pick(workers, request)
  for _, worker in ipairs(workers) do
    local count = worker.metrics[SERIES]
    if count and count > (counts[worker] or count) then
      avoid_until[worker] = request.time_s + AVOID_S
    end
    counts[worker] = count
  end
  return kvroute.best(workers, is_calm, request.time_s)
end

return policy
