-- Clients use stable names. Each stands for the first of its models that has a worker.

local ALIASES = {
  ["gpt-4o"] = { "llama-70b", "llama-8b" },
  ["gpt-4o-mini"] = { "llama-8b" },
}

local policy = {}

---@param request kvroute.Request
---@return nil, string?, kvroute.Refusal?
function policy.accept(request)
  local models = ALIASES[request.model]
  if not models then
    return
  end
  for _, model in ipairs(models) do
    if request:workers_for(model) > 0 then
      request.model = model
      return
    end
  end
  return nil, "no_model_is_up", { retry_after_s = 5 }
end

return policy
