-- A configuration for `kvroute serve --config kvroute.lua`. `kvroute check kvroute.lua` checks it.
-- docs/operating.md lists every key.

local workers = {}
for _, zone in ipairs({ "east", "west" }) do
  for number = 1, 2 do
    -- kvroute asks each engine for its model, its ranks and its event endpoints.
    local url = ("http://vllm-%s-%d.example:8000"):format(zone, number)
    workers[#workers + 1] = { url = url, labels = { zone = zone } }
  end
end

return {
  listen = "127.0.0.1:8090", -- any other address needs a token
  proxy = "127.0.0.1:8000",
  policies = "policies",
  workers = workers,

  -- vLLM's file tier has a medium of its own, and sends no removals.
  media = { FS = "disk" },
  expiry_s = { disk = 3600 },

  shutdown_s = 45,
}
