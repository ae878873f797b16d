-- Many clients at once, on one thread: chats through the proxy, of which some vanish half way, and
-- others straight to the engines, which the router learns of only from events.

local http = require("tests.support.http")
local process = require("tests.support.process")
local socket = require("socket")

local CLIENTS, REQUESTS_PER_S, LATEST, OLDER = 32, 150, 150, 100
local SYSTEM_PROMPTS, TURNS = 12, 6
local REPLY = "This reply comes from a simulated engine."

local Traffic = {}
Traffic.__index = Traffic

--- `counts` gets how the requests ended. `sample` has the latest bodies, and some of any age.
function Traffic.new(fleet, counts)
  local self = { fleet = fleet, counts = counts, clients = {}, chats = {}, sample = {}, sent = 0 }
  self.next_s = process.now()
  return setmetatable(self, Traffic)
end

local function words(count, choose)
  local list = {}
  for i = 1, count do
    list[i] = "w" .. choose(i)
  end
  return table.concat(list, " ")
end

local function new_chat(self)
  local topic = math.random(SYSTEM_PROMPTS)
  local system = words(40 + 25 * topic, function(i) return topic * i end)
  return {
    model = math.random() < 0.25 and self.fleet.adapter() or "m",
    cache_salt = math.random() < 0.2 and "tenant-" .. math.random(1e6) or nil,
    messages = { { role = "system", content = system } },
  }
end

local function next_body(self)
  local slot = math.random(2 * CLIENTS)
  local chat = self.chats[slot]
  if not chat or #chat.messages > 2 * TURNS then
    chat = new_chat(self)
  end
  local question = words(math.random(5, 120), function() return math.random(1e4) end)
  table.insert(chat.messages, { role = "user", content = question })
  chat.stream = math.random() < 0.8
  chat.stream_options = chat.stream and { include_usage = true } or nil
  chat.max_tokens = math.random() < 0.8 and 8 or math.random(200)
  local body = http.encode(chat)
  table.insert(chat.messages, { role = "assistant", content = REPLY })
  self.chats[slot] = chat
  return body, chat.model
end

local function remember(self, body)
  self.sent = self.sent + 1
  self.sample[self.sent % LATEST + 1] = body
  if math.random() < 0.02 then
    self.sample[LATEST + math.random(OLDER)] = body
  end
end

local function start_client(self)
  local direct = math.random() < 0.2
  local connection = http.connect(direct and self.fleet:any().port or self.fleet.router.proxy_port)
  assert(connection or direct, "the proxy refused a connection")
  if connection then
    local body, model = next_body(self)
    remember(self, body)
    connection:send("POST", "/v1/chat/completions", body, { connection = "close" })
    connection.socket:settimeout(0)
    local leaves_s = math.random() < 0.15 and process.now() + 0.05 * math.random()
    self.clients[connection.socket] =
      { direct = direct, model = model, began_s = process.now(), leaves_s = leaves_s, reply = "" }
  end
end

local function failed_tries(router, head)
  local count = 0
  local id = head:match("x%-kvroute%-request%-id: (%x+)")
  for _, try in ipairs(router:call("GET", "/decisions/" .. id).tries) do
    count = count + ((try.outcome == "engine_error" or try.outcome == "unanswered") and 1 or 0)
  end
  return count
end

-- Some engine always serves the base model. So only an adapter's request may be turned away, or one
-- that has met as many failing engines as a request may.
local function refusal(self, client, status, head, body)
  assert(http.decode(body).error.message, body)
  if client.model ~= "m" then
    return ("requests answered %s, for an adapter that had gone"):format(status)
  end
  assert(failed_tries(self.fleet.router, head) >= 3,
    "a request that an engine could have served failed: " .. client.reply)
  return "requests that failed on three engines"
end

local function outcome(self, client)
  local status, head, body = client.reply:match("^HTTP/1%.1 (%d+)(.-\r\n)\r\n(.*)$")
  assert(status, "the proxy closed a connection without a reply")
  if status ~= "200" then
    return refusal(self, client, status, head, body)
  end
  head = head:lower()
  local length = tonumber(head:match("content%-length: (%d+)"))
  if length and #body < length or not length and body:sub(-7) ~= "\r\n0\r\n\r\n" then
    local killed_s = self.fleet.killed_s[head:match("x%-kvroute%-worker: (%S+)")] or 0
    assert(killed_s >= client.began_s, "a live engine's reply was cut short: " .. client.reply)
    assert(body:find('"choices"'), "a request failed before its output began: " .. client.reply)
    return "requests cut short by an engine's death"
  end
  assert(body:find(length and '"usage"' or "data: [DONE]", 1, true), "a cut reply looks complete")
  return "requests completed"
end

local function finish(self, tcp, what)
  self.counts[what] = self.counts[what] + 1
  self.clients[tcp] = nil
  tcp:close()
end

--- Reads what has arrived, waiting a moment for it. Returns how many clients were waiting.
function Traffic:read()
  local open = {}
  for tcp, client in pairs(self.clients) do
    if client.leaves_s and process.now() > client.leaves_s then
      finish(self, tcp, "clients that vanished")
    else
      open[#open + 1] = tcp
    end
  end
  for _, tcp in ipairs((socket.select(open, nil, 0.005))) do
    local client = self.clients[tcp]
    local all, failure, part = tcp:receive("*a")
    client.reply = client.reply .. (all or part)
    if failure ~= "timeout" then
      finish(self, tcp, client.direct and "requests straight to an engine" or outcome(self, client))
    end
  end
  return #open
end

--- Reads, then starts a client if one is due.
function Traffic:step()
  if self:read() < CLIENTS and process.now() >= self.next_s then
    self.next_s = math.max(self.next_s + 1 / REQUESTS_PER_S, process.now() - 0.1)
    start_client(self)
  end
end

function Traffic:drain()
  process.wait_for(function() return self:read() == 0 end, "the last requests to end")
end

return Traffic
