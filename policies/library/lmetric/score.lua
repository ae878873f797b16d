-- LMetric (arXiv 2603.15202): the least product of the tokens to prefill and the requests in
-- flight. A product needs no weights.

local policy = {}

---@param worker kvroute.Worker
---@param request kvroute.Request
---@return number
function policy.score(worker, request)
  -- A full hit still computes one token, so load always counts.
  local new_tokens = math.max(1, request.prompt_tokens - worker.credit_tokens)
  return -(worker.pending_prefill_tokens + new_tokens) * (worker.active_requests + 1)
end

return policy
