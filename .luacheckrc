std = "luajit"
max_line_length = 100
exclude_files = { "build*/" }
files["**/*_spec.lua"] = { std = "+busted" }

-- What the sandbox adds for policies.
local API = { fields = { "log", "count", "hash", "best", "now", "take" } }
local POLICY = { read_globals = { kvroute = API } }
files["policies"] = POLICY
files["examples"] = POLICY
files["tests/release"] = POLICY
files["src/cli/assets"] = POLICY
files["lua/kvroute/types.lua"] = { globals = { "kvroute" }, unused_args = false }
