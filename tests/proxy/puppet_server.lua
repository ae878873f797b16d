-- The process behind puppet.lua: an HTTP server that sends whatever bytes it was told to.

local cjson = require("cjson")
local socket = require("socket")

local NOT_FOUND = { "HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\n{}" }

local listener = assert(socket.bind("127.0.0.1", 0, 1024))
local routes = cjson.decode(arg[1])
local state = { seen = {}, left = 0, closed = {}, sent = 0 }
local tasks, releases, connections = {}, 0, 0

local function receive(tcp, pattern)
  local data, failure, part = nil, "timeout", ""
  while not data do
    if failure ~= "timeout" then
      coroutine.yield("gone")
    end
    data, failure, part = tcp:receive(pattern, part)
    if failure == "timeout" then
      coroutine.yield("read")
    end
  end
  return data
end

local function send(tcp, bytes)
  local at = 0
  while at < #bytes do
    local sent, failure, part = tcp:send(bytes, at + 1)
    at = sent or part
    if failure then
      coroutine.yield(failure == "timeout" and "write" or "gone")
    end
  end
end

local function read_request(tcp)
  local method, path = receive(tcp, "*l"):match("^(%S+) (%S+)")
  local request = { method = method, path = path, headers = {} }
  for line in function() return receive(tcp, "*l") end do
    if line == "" then
      break
    end
    local name, value = line:match("^([^:]+):%s*(.*)$")
    request.headers[name:lower()] = value
  end
  local length = tonumber(request.headers["content-length"]) or 0
  request.body = length > 0 and receive(tcp, length) or ""
  while request.headers["transfer-encoding"] do
    local size = tonumber(receive(tcp, "*l"), 16)
    request.body = request.body .. receive(tcp, size + 2):sub(1, size)
    if size == 0 then
      break
    end
  end
  return request
end

local function hold(tcp)
  local before = releases
  while releases == before do
    coroutine.yield("hold")
    if select(2, tcp:receive(1)) == "closed" then
      state.left = state.left + 1
      coroutine.yield("gone")
    end
  end
end

local function act(tcp, step)
  if type(step) == "string" then
    send(tcp, step)
  elseif step.hold then
    hold(tcp)
  elseif step.times then
    for _ = 1, step.times do
      send(tcp, step.bytes)
      state.sent = state.sent + #step.bytes
    end
  else
    if step.after_request then
      read_request(tcp)
    end
    tcp:setoption("linger", { on = step.reset or false, timeout = 0 })
    coroutine.yield("gone")
  end
end

local function control(request)
  if request.path == "/_routes" then
    for path, steps in pairs(cjson.decode(request.body)) do
      routes[path] = steps
    end
  elseif request.path == "/_release" then
    releases = releases + 1
  end
  local body = request.path == "/_state" and cjson.encode(state) or "{}"
  return { ("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s"):format(#body, body) }
end

local function serve(tcp, number)
  while true do
    local request = read_request(tcp)
    local is_control = request.path:find("^/_")
    request.connection = number
    state.seen[#state.seen + 1] = not is_control and request or nil
    local steps = is_control and control(request) or routes[request.path:match("^[^?]*")]
    for _, step in ipairs(steps or NOT_FOUND) do
      act(tcp, step)
    end
  end
end

local function resume(tcp)
  local task = tasks[tcp]
  task.wants = select(2, assert(coroutine.resume(task.thread, tcp, task.number)))
  if task.wants == "gone" then
    state.closed[tostring(task.number)] = true
    tasks[tcp] = nil
    tcp:close()
  end
end

local function accept()
  for tcp in function() return listener:accept() end do
    tcp:settimeout(0)
    tcp:setoption("tcp-nodelay", true)
    connections = connections + 1
    tasks[tcp] = { thread = coroutine.create(serve), number = connections, wants = "read" }
  end
end

listener:settimeout(0)
print(("port %d"):format(select(2, listener:getsockname())))
io.stdout:flush()
while true do
  local readers, writers = { listener }, {}
  for tcp, task in pairs(tasks) do
    table.insert(task.wants == "write" and writers or readers, tcp)
  end
  local readable, writable = socket.select(readers, writers)
  for tcp in pairs(tasks) do
    if readable[tcp] or writable[tcp] then
      resume(tcp)
    end
  end
  for tcp, task in pairs(tasks) do
    if task.wants == "hold" then
      resume(tcp)
    end
  end
  accept()
end
