-- Child processes, free ports, scratch directories and waiting, for black-box specs.

local ffi = require("ffi")
local socket = require("socket")

-- The labels keep these apart from other modules' declarations of the same functions.
ffi.cdef([[
int process_spawn(int *pid, const char *file, const void *actions, const void *attributes,
                  const char **argv, const char **envp) __asm__("posix_spawnp");
int process_actions_init(void *actions) __asm__("posix_spawn_file_actions_init");
int process_actions_destroy(void *actions) __asm__("posix_spawn_file_actions_destroy");
int process_actions_open(void *actions, int fd, const char *path, int flags, unsigned mode)
    __asm__("posix_spawn_file_actions_addopen");
int process_actions_closefrom(void *actions, int fd)
    __asm__("posix_spawn_file_actions_addclosefrom_np");
int process_waitpid(int pid, int *status, int options) __asm__("waitpid");
int process_kill(int pid, int signal) __asm__("kill");
char *process_mkdtemp(char *template) __asm__("mkdtemp");
extern const char **process_environ __asm__("environ");
]])
local C = ffi.C

local SIGNALS = { HUP = 1, INT = 2, KILL = 9, TERM = 15, CONT = 18, STOP = 19 }
local O_RDONLY, O_WRONLY, WNOHANG = 0, 1, 1
local PATIENCE_S = 20 -- only a failing spec waits this long

local process = {}

process.now = socket.gettime
process.sleep = socket.sleep

--- `it`, or where LuaJIT lacks GC64, and so gives a policy no arena, a `pending` that says so.
function process.with_gc64(it, pending)
  return ffi.abi("gc64") and it or function(name)
    pending(name .. " (needs a LuaJIT with GC64)")
  end
end

--- The path of a built program: "kvroute", "tests/mock_engine".
function process.binary(name)
  return (os.getenv("KVROUTE_BUILD") or "build") .. "/" .. name
end

--- Polls until `condition` returns a true value, and returns it. `what` names it in the failure,
--- and may be a function.
function process.wait_for(condition, what, timeout_s)
  local deadline = process.now() + (timeout_s or PATIENCE_S)
  local pause_s = 0.001
  while true do
    local late = process.now() > deadline
    local value = condition()
    if value then
      return value
    elseif late then
      what = type(what) == "function" and what() or what
      error("timed out waiting for " .. (what or "a condition"), 2)
    end
    process.sleep(pause_s)
    pause_s = math.min(2 * pause_s, 0.025)
  end
end

--- A port that was free just now. Prefer port 0 where the program says what it got.
function process.free_port()
  local probe = assert(socket.bind("127.0.0.1", 0))
  local _, port = probe:getsockname()
  probe:close()
  return tonumber(port)
end

--- Returns nil if there is no such file.
function process.read_file(path)
  local file = io.open(path, "rb")
  local content = file and file:read("*a")
  return file and file:close() and content
end

--- Returns `path`.
function process.write_file(path, content)
  local file = assert(io.open(path, "wb"))
  assert(file:write(content))
  assert(file:close())
  return path
end

local Child = {}
Child.__index = Child

local children, directories = {}, {}

local function c_strings(list)
  local array = ffi.new("const char *[?]", #list + 1)
  for i, item in ipairs(list) do
    array[i - 1] = item
  end
  return array
end

local function environment(changes)
  local list, i = {}, 0
  while C.process_environ[i] ~= nil do
    local entry = ffi.string(C.process_environ[i])
    list[#list + 1] = changes[entry:match("^[^=]*")] == nil and entry or nil
    i = i + 1
  end
  for name, value in pairs(changes) do
    list[#list + 1] = value and name .. "=" .. value or nil
  end
  return list
end

--- Starts `argv`, with no shell. `options.env` sets variables, or with false unsets them, and
--- `options.stdin` names a file.
function process.spawn(argv, options)
  options = options or {}
  local child = setmetatable({ argv = {}, paths = { os.tmpname(), os.tmpname() } }, Child)
  for i, word in ipairs(argv) do
    child.argv[i] = tostring(word)
  end
  child.env = environment(options.env or {})
  local actions, pid = ffi.new("uint64_t[32]"), ffi.new("int[1]")
  C.process_actions_init(actions)
  C.process_actions_open(actions, 0, options.stdin or "/dev/null", O_RDONLY, 0)
  C.process_actions_open(actions, 1, child.paths[1], O_WRONLY, 0)
  C.process_actions_open(actions, 2, child.paths[2], O_WRONLY, 0)
  C.process_actions_closefrom(actions, 3) -- or the child would hold the spec's sockets open
  local errno =
    C.process_spawn(pid, child.argv[1], actions, nil, c_strings(child.argv), c_strings(child.env))
  C.process_actions_destroy(actions)
  if errno ~= 0 then
    child:close_output()
    error(("cannot start %s: errno %d"):format(child.argv[1], errno), 2)
  end
  child.pid, children[child] = pid[0], true
  return child
end

function Child:stdout()
  return self.output and self.output[1] or process.read_file(self.paths[1])
end

function Child:stderr()
  return self.output and self.output[2] or process.read_file(self.paths[2])
end

--- Both streams.
function Child:log()
  return self:stdout() .. self:stderr()
end

function Child:close_output()
  self.output = { self:stdout(), self:stderr() }
  os.remove(self.paths[1])
  os.remove(self.paths[2])
end

--- The exit status, or nil while it runs. Death by a signal is 128 plus its number.
function Child:poll()
  local raw = ffi.new("int[1]")
  if not self.status and C.process_waitpid(self.pid, raw, WNOHANG) == self.pid then
    local signal = raw[0] % 128
    self.status = signal == 0 and math.floor(raw[0] / 256) or 128 + signal
    self:close_output()
    children[self] = nil
  end
  return self.status
end

function Child:describe()
  return table.concat(self.argv, " ") .. ", which wrote:\n" .. self:log():sub(-6000)
end

--- Returns the exit status. Fails on a sanitizer's report.
function Child:wait(timeout_s)
  process.wait_for(function() return self:poll() end, function()
    return "the end of " .. self:describe()
  end, timeout_s)
  local log = self:stderr()
  if log:find("ERROR: %a+Sanitizer") or log:find("WARNING: ThreadSanitizer")
    or log:find("%d: runtime error: ") then
    error("a sanitizer stopped " .. self:describe(), 2)
  end
  return self.status
end

--- `name` is as for kill(1): "TERM", "HUP", "STOP".
function Child:signal(name)
  if not self:poll() then
    C.process_kill(self.pid, SIGNALS[name])
  end
end

--- Waits for a Lua pattern in its output, and returns the first capture.
function Child:wait_for_log(pattern, timeout_s)
  local function missing()
    return ("%q from %s"):format(pattern, self:describe())
  end
  return process.wait_for(function()
    local ended = self:poll()
    return self:log():match(pattern) or (ended and error("it ended without " .. missing()))
  end, missing, timeout_s)
end

--- Sends SIGTERM, and fails unless it exits with 0. After kill() or stop() it does nothing.
function Child:stop(timeout_s)
  if not self.stopped then
    self.stopped = true
    self:signal("CONT") -- sent later, it could cancel the stop that LeakSanitizer waits for
    self:signal("TERM")
    local status = self:wait(timeout_s)
    if status ~= 0 then
      error(("exit status %d from %s"):format(status, self:describe()), 2)
    end
  end
end

function Child:kill()
  self.stopped = true
  self:signal("KILL")
  self:wait()
end

--- Runs `argv` to its end. Returns its status, standard output and standard error.
function process.run(argv, options)
  local child = process.spawn(argv, options)
  return child:wait(options and options.timeout_s), child:stdout(), child:stderr()
end

--- Whether a program is on the PATH.
function process.installed(name)
  return process.run({ "sh", "-c", 'command -v "$0"', name }) == 0
end

--- A new directory that holds `files`, a table from name to content. It goes when busted ends.
function process.temp_dir(files)
  local template = (os.getenv("TMPDIR") or "/tmp") .. "/kvroute-spec-XXXXXX"
  local buffer = ffi.new("char[?]", #template + 1, template)
  assert(C.process_mkdtemp(buffer) ~= nil, "cannot make a directory")
  local path = ffi.string(buffer)
  directories[#directories + 1] = path
  for name, content in pairs(files or {}) do
    process.write_file(path .. "/" .. name, content)
  end
  return path
end

--- Kills the children that a failed spec left behind, and removes the scratch directories.
function process.clean_up()
  for child in pairs(children) do
    child:kill()
  end
  if #directories > 0 then
    process.run({ "rm", "-rf", "--", unpack(directories) })
    directories = {}
  end
end

if package.loaded.busted then
  package.loaded.busted.subscribe({ "exit" }, function()
    process.clean_up()
    return nil, true
  end)
end

return process
