-- The daemon stays in service when its readers stall, and when its clients take all that they can.

local Rig = require("tests.proxy.rig")
local http = require("tests.support.http")
local process = require("tests.support.process")
local scene = require("tests.support.scene")

describe("the daemon under pressure", function()
  local rig = Rig.new()

  after_each(function()
    rig:stop()
    scene.close()
  end)

  --- A named pipe whose reader is there, but never reads.
  local function stalled_pipe()
    local path = process.temp_dir() .. "/pipe"
    assert.equal(0, (process.run({ "mkfifo", path })))
    return path, assert(io.open(path, "r+"))
  end

  it("serves on while nobody reads its log", function()
    local path, reader = stalled_pipe()
    local port = process.free_port()
    local script = 'exec "$0" serve --listen "127.0.0.1:$1" 2>"$2"'
    local child = process.spawn({ "sh", "-c", script, process.binary("kvroute"), port, path })
    finally(function() child:kill() reader:close() end)
    local connection = process.wait_for(function() return http.connect(port) end, "the port")
    local endpoint = "ipc://" .. process.temp_dir() .. "/events"

    -- Each round logs three lines, until they have filled the pipe and the backlog.
    process.wait_for(function()
      for _ = 1, 500 do
        local worker = { instance_id = 1, model_name = "m", endpoint = endpoint, lables = {} }
        worker.bind, worker.topic = true, "t"
        assert.equal(201, connection:request("POST", "/register", worker).status)
        assert.equal(200, connection:request("POST", "/unregister", { instance_id = 1 }).status)
      end
      return connection:request("GET", "/metrics").body:find('{output="log"} [1-9]')
    end, "dropped lines", 120)
    child:stop()
  end)

  it("serves on while nobody reads its access log or its trace", function()
    local path, reader = stalled_pipe()
    finally(function() reader:close() end)
    rig:fleet(1, nil, { "--access-log", path, "--trace-out", path })

    for _ = 1, 150 do -- over twice what the pipe holds
      local reply = rig:post(Rig.chat("Hi"), nil, { ["x-request-id"] = ("x"):rep(1000) })
      assert.equal(200, reply.status)
    end
  end)

  it("says when its access log cannot be written", function()
    rig:fleet(1, nil, { "--access-log", "/dev/full" })

    assert.equal(200, rig:post(Rig.chat("Hi")).status)
    rig.router:wait_for_log("cannot write the access log: No space left")
    assert.equal(1, rig.router:metric("kvroute_output_dropped_lines_total", '"access_log"'))
  end)

  it("answers on the control port when the proxy's clients have every descriptor", function()
    rig:fleet(1, nil, { prefix = { "prlimit", "--nofile=128" } })
    local socket = require("socket")
    for _ = 1, 150 do
      table.insert(rig.connections, (assert(socket.connect("127.0.0.1", rig.router.proxy_port))))
    end

    process.wait_for(function()
      return rig.router:metric("kvroute_http_refusals_total", '"proxy"', "descriptors") > 0
    end, "the proxy to run out")
    assert.equal(200, rig.router:request("GET", "/health").status)
  end)

  it("asks for the control port's token before it takes a body", function()
    local router = scene.router({ env = { KVROUTE_TOKEN = "sesame" }, token = "sesame" })
    local function announce(line, headers)
      local connection = scene.connection(router)
      connection.socket:send(line .. " HTTP/1.1\r\nHost: localhost\r\n" .. headers .. "\r\n\r\n")
      return connection
    end

    local statuses = { ["POST /query"] = 401, ["GET /health"] = 401, ["POST /x"] = 404 }
    for line, status in pairs(statuses) do
      for _, framing in ipairs({ "Content-Length: 100000000", "Transfer-Encoding: chunked" }) do
        assert.equal(status, announce(line, framing):read().status, line)
      end
    end
    local slow = announce("POST /drain", "Authorization: Bearer sesame\r\n"
      .. "Content-Type: application/json\r\nContent-Length: 17\r\nExpect: 100-continue")
    assert.equal(100, slow:read_head().status)
    slow.socket:send('{"instance_id":1}')
    assert.matches("no worker has that instance_id", slow:read().body)
  end)

  it("shows in /workers a worker that rests, and why", function()
    local failing = rig:engine({ fail_status = 500 })
    rig:engine()
    failing.spec = ",labels.first=yes"
    rig:serve({
      config = "{ outlier_failures = 2, outlier_rest_s = 100 }",
      score = "return { score = function(w) return w.labels.first and 1 or 0 end }",
    })

    rig:post(Rig.chat("Hi"))
    local rank = rig.router:listener(failing.url)
    assert.same({ "healthy", 1 }, { rank.condition, rank.outlier.failures })
    rig:post(Rig.chat("Hi"))
    rank = rig.router:listener(failing.url)
    assert.same({ "resting", "failures" }, { rank.condition, rank.outlier.cause })
    assert.is_true(rank.outlier.rest_left_s > 50)
  end)
end)
