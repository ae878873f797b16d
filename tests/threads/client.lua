-- A process that sends chats until one fails or a file appears, and prints what came of them.
-- Its argument is JSON: `port`, `ca_file` (for TLS), `bodies`, `keep_alive`, `stop_file`.

local http = require("tests.support.http")
local process = require("tests.support.process")

local options = http.decode(arg[1])
http.tls_ports[options.port] = options.ca_file
local counts = { hits = 0, misses = 0, failures = {} }
local connection

local function ask(body)
  local failure
  if not connection then
    connection, failure = http.connect(options.port)
  end
  local reply
  if connection then
    reply, failure = connection:request("POST", "/v1/chat/completions", body)
    if not (reply and options.keep_alive and reply.headers.connection ~= "close") then
      connection:close()
      connection = nil
    end
  end
  if not reply or reply.status ~= 200 or not reply.complete then
    table.insert(counts.failures, failure or reply.body)
    return
  end
  local outcome = tonumber(reply.body:match('"cached_tokens":(%d+)')) > 0 and "hits" or "misses"
  counts[outcome] = counts[outcome] + 1
end

repeat
  for _, body in ipairs(options.bodies) do
    ask(body)
  end
until #counts.failures > 0 or process.read_file(options.stop_file)
print(http.encode(counts))
