-- Seeded changes of membership, by the API and by the configuration at once.

local process = require("tests.support.process")
local scene = require("tests.support.scene")

local SEED, STEPS = 1, 300

local function sorted(list)
  table.sort(list)
  return list
end

local function any_worker(endpoint)
  local id, rank = math.random(4), math.random(0, 1)
  return {
    instance_id = id,
    dp_rank = rank,
    model_name = math.random(8) == 1 and "other" or "m",
    endpoint = endpoint,
    bind = true,
    topic = ("t%d"):format(math.random(3) == 1 and math.random(4) or id), -- some of them clash
    lookahead = math.random(4) == 1,
    drain = math.random(8) == 1,
  }
end

local function any_config(endpoint)
  local entries = {}
  for _ = 1, math.random(0, 5) do
    local worker, fields = any_worker(endpoint), {}
    for name, value in pairs(worker) do
      fields[#fields + 1] = name .. "=" .. tostring(value)
    end
    entries[worker.instance_id * 2 + worker.dp_rank] = ("%q,"):format(table.concat(fields, ","))
  end
  local source = "return { workers = {"
  for key = 2, 9 do
    source = source .. (entries[key] or "")
  end
  return source .. "} }"
end

--- The ranks of the model that /workers calls up, and those that /route weighs.
local function both_views(router)
  local listed, weighed = {}, {}
  for _, worker in ipairs(router:call("GET", "/workers?model_name=m")) do
    for rank, listener in pairs(worker.listeners) do
      listed[#listed + 1] = listener.state == "up" and worker.name .. "/" .. rank or nil
    end
  end
  local body = { model_name = "m", token_ids = {}, explain = true }
  for i, candidate in ipairs(router:request("POST", "/route", body).json.candidates or {}) do
    weighed[i] = candidate.worker .. "/" .. candidate.dp_rank
  end
  return sorted(listed), sorted(weighed)
end

describe("membership under churn", function()
  after_each(scene.close)

  it("keeps /workers and /route in step, and leaves nothing (seed " .. SEED .. ")", function()
    math.randomseed(SEED)
    local directory = process.temp_dir({ config = "return {}" })
    local endpoint, booked, compared = "ipc://" .. directory .. "/events", {}, 0
    local router = scene.router({ "--config", directory .. "/config" })
    local function reload(source)
      assert(os.rename(process.write_file(directory .. "/next", source), directory .. "/config"))
      router:request("POST", "/reload")
    end
    local function name_one(path, rank)
      router:request("POST", path, { instance_id = math.random(4), dp_rank = rank })
    end
    local moves = {
      function() reload(any_config(endpoint)) end,
      function() router:request("POST", "/register", any_worker(endpoint)) end,
      function() name_one("/unregister", math.random(3) > 1 and math.random(0, 1) or nil) end,
      function() name_one(math.random(2) == 1 and "/drain" or "/undrain") end,
      function()
        local body = { model_name = "m", token_ids = { 1 }, reserve = true }
        booked[#booked + 1] = router:request("POST", "/route", body).json.reservation_id
      end,
      function() router:request("DELETE", "/reservations/" .. (table.remove(booked, 1) or "0")) end,
    }

    for _ = 1, STEPS do
      moves[math.random(#moves)]()
      local listed, weighed = both_views(router)
      assert.same(listed, weighed)
      compared = compared + #listed
    end
    assert.is_true(compared > STEPS / 2)

    reload("return {}")
    for id = 1, 4 do
      router:request("POST", "/unregister", { instance_id = id })
    end
    assert.same({}, router:workers())
    for _, name in ipairs({ "workers", "reservations", "worker_warnings" }) do
      assert.equal(0, router:metric("kvroute_" .. name), name)
    end
  end)
end)
