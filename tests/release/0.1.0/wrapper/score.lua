-- The manual's way to extend the default: call its hooks from your own.
local default = require("default.score")

local function score(worker, request)
  return worker.labels.pool ~= "spare" and default.score(worker, request) or nil
end

local function finish(worker, outcome)
  default.finish(worker, outcome)
end

return { score = score, finish = finish }
