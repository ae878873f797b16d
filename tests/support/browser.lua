-- Headless Chromium, driven through chromedriver's WebDriver API.

local http = require("tests.support.http")
local process = require("tests.support.process")

local ENTER = "\238\128\135" -- WebDriver's code for the key

local Browser = {}
Browser.__index = Browser

function Browser.installed()
  return process.installed("chromedriver")
end

local function command(self, method, path, body)
  local reply = assert(http.request(self.port, method, self.session .. path, body))
  if reply.status ~= 200 then
    error(("%s: %s"):format(path, reply.json.value.message), 3)
  end
  return reply.json.value
end

function Browser.start()
  local self = setmetatable({ session = "/session", port = process.free_port() }, Browser)
  local arguments = {
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--window-size=1280,1100",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  }
  if select(2, process.run({ "id", "-u" })) == "0\n" then
    table.insert(arguments, "--no-sandbox") -- as root it will not start with one
  end
  self.driver = process.spawn({ "chromedriver", "--port=" .. self.port })
  self.driver:wait_for_log("started successfully")
  local connection = assert(http.connect(self.port))
  connection.socket:settimeout(120) -- a cold start on a busy machine
  local reply = assert(connection:request("POST", "/session", { capabilities = { alwaysMatch = {
    ["goog:chromeOptions"] = { args = arguments },
    ["goog:loggingPrefs"] = { browser = "SEVERE" },
  } } }))
  connection:close()
  self.session = "/session/" .. assert(reply.json.value.sessionId, reply.body)
  return self
end

function Browser:stop()
  command(self, "DELETE", "")
  self.driver:kill()
end

function Browser:open(url)
  command(self, "POST", "/url", { url = url })
end

--- Runs the body of a function in the page, and returns its result.
function Browser:run(script, ...)
  return command(self, "POST", "/execute/sync", { script = script, args = { ... } })
end

--- The text that a person sees in the first element that matches; "" if there is none.
function Browser:text(selector)
  return self:run([[
    const node = document.querySelector(arguments[0]);
    return node?.checkVisibility() ? node.innerText : ""]], selector)
end

--- Waits until that text holds `words`, and returns it.
function Browser:wait_for_text(selector, words)
  return process.wait_for(function()
    local text = self:text(selector)
    return text:find(words, 1, true) and text
  end, function()
    return ("%q in %s, on a page that shows:\n%s"):format(words, selector, self:text("body"))
  end)
end

--- Clicks the middle of an element with the mouse, even if the page redraws it meanwhile.
function Browser:click(selector)
  local x, y = unpack(self:run([[
    const node = document.querySelector(arguments[0]);
    node.scrollIntoView({ block: "center" });
    const box = node.getBoundingClientRect();
    return [box.x + box.width / 2, box.y + box.height / 2].map(Math.round)]], selector))
  command(self, "POST", "/actions", { actions = { { type = "pointer", id = "mouse", actions = {
    { type = "pointerMove", x = x, y = y },
    { type = "pointerDown", button = 0 },
    { type = "pointerUp", button = 0 },
  } } } })
end

--- Types into a field, and presses Enter.
function Browser:submit(selector, text)
  local found = command(self, "POST", "/element", { using = "css selector", value = selector })
  local _, id = next(found)
  command(self, "POST", "/element/" .. id .. "/value", { text = text .. ENTER })
end

function Browser:resize(width, height)
  command(self, "POST", "/window/rect", { width = width, height = height })
end

--- The errors in the console since the last call.
function Browser:errors()
  return command(self, "POST", "/se/log", { type = "browser" })
end

--- A PNG of the window.
function Browser:screenshot()
  return (require("mime").unb64(command(self, "GET", "/screenshot")))
end

return Browser
