-- The Lua 5.3 half of haproxy.cfg.
-- luacheck: read globals core filter
---@diagnostic disable: undefined-global

local HOOK = os.getenv("KVROUTE_HOOK")
local NOT_FORWARDED = {
  ["host"] = true, ["content-length"] = true, ["transfer-encoding"] = true, ["expect"] = true,
  ["connection"] = true, ["x-kvroute-ttl-s"] = true,
}

---@param txn table
---@param status integer
---@param headers table<string, string[]>
---@param body string?
local function refuse(txn, status, headers, body)
  local reply = txn:reply({ status = status, body = body })
  for _, name in ipairs({ "content-type", "retry-after" }) do
    if headers[name] then
      reply:add_header(name, headers[name][0])
    end
  end
  txn:done(reply)
end

---@param txn table
---@return table reply
local function ask_hook(txn)
  local headers = {}
  for name, values in pairs(txn.http:req_get_headers()) do
    headers[name] = not NOT_FORWARDED[name] and { values[0] } or nil
  end
  local client, method = core.httpclient(), txn.sf:method():lower()
  local url, body = HOOK .. "/pick" .. txn.sf:path(), txn.sf:req_body()
  local request = { url = url, headers = headers, body = body ~= "" and body or nil }
  return (client[method] or client.get)(client, request)
end

core.register_action("kvroute_pick", { "http-req" }, function(txn)
  -- HAProxy cuts a body that overflows its buffer, and the policy must see all of it.
  if txn.f:req_body_size() > txn.f:req_body_len() then
    return refuse(txn, 413, {})
  end
  local reply = ask_hook(txn)
  local headers = reply.headers or {}
  if reply.status ~= 200 then
    return refuse(txn, reply.status > 0 and reply.status or 503, headers, reply.body)
  end
  for name in headers["x-envoy-auth-headers-to-remove"][0]:gmatch("[^,]+") do
    txn.http:req_del_header(name:lower())
  end
  for name in headers["x-kvroute-headers-to-set"][0]:gmatch("[^,]+") do
    txn.http:req_set_header(name:lower(), (headers[name:lower()][0]:gsub("%%", "%%%%")))
  end
  local host, port = headers["x-gateway-destination-endpoint"][0]:match("^%[?(.-)%]?:(%d+)$")
  txn:set_var("txn.engine_host", host)
  txn:set_var("txn.engine_port", tonumber(port))
  txn:set_var("txn.reservation", headers["x-kvroute-reservation"][0])
end)

-- A filter may not wait, so it leaves its reports to a task.
local reports = {}

core.register_task(function()
  while true do
    local batch = reports
    reports = {}
    for _, report in ipairs(batch) do
      local client = core.httpclient()
      client[report.method](client, { url = HOOK .. "/reservations/" .. report.path })
    end
    core.msleep(5)
  end
end)

local Report = { id = "kvroute_report", flags = filter.FLT_CFG_FL_HTX }
Report.__index = Report

---@return table
function Report.new()
  return setmetatable({}, Report)
end

---@param txn table
---@param message table
function Report:http_headers(txn, message)
  if message:is_resp() then
    self.status = txn.f:status()
    filter.register_data_filter(self, message.channel)
  end
end

---@param txn table
---@param message table
function Report:http_payload(txn, message)
  local reservation = not self.has_output and txn:get_var("txn.reservation")
  if reservation and (message:body() or "") ~= "" then
    self.has_output = true
    reports[#reports + 1] = { method = "post", path = reservation .. "/prefill_complete" }
  end
end

---@param message table
function Report:http_end(_, message)
  self.is_whole = self.is_whole or message:is_resp()
end

---@param txn table
function Report:end_analyze(txn)
  local reservation = not self.is_released and txn:get_var("txn.reservation")
  if reservation then
    self.is_released = true
    local status = self.is_whole and self.status or 499
    reports[#reports + 1] = { method = "delete", path = reservation .. "?status=" .. status }
  end
end

core.register_filter("kvroute_report", Report, function(class) return class end)
