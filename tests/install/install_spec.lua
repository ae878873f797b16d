-- What a user gets from the package and from a clone, tried outside this checkout.

local process = require("tests.support.process")

local SLOW_S = 900
local ROUTED = "worker 2 holds 8 of 10 tokens\n"

local DEMO_END = "With %-%-keep it stays up"
local STARTER = "kvroute init mine; busted -C mine"
local STARTER_PASSED = "[1-9]%d* success%a* / 0 failures / 0 errors"

local OWN_POLICY = {
  ["score.lua"] = "return { score = function(worker) return -worker.cached_tokens end }",
  ["score_spec.lua"] = [[
    local testing = require("kvroute.testing")
    it("shuns the cache", function()
      local fleet, prompt = testing.fleet({ workers = 2 }), testing.prompt(64)
      fleet:store(1, prompt)
      assert.routes_to(2, fleet:route(prompt))
    end)]],
}

--- Runs a shell script, which sees the other arguments as $1 and on. Returns what it printed.
local function shell(script, ...)
  local status, out, err = process.run({ "sh", "-ec", script, "sh", ... },
    { env = { KVROUTE_BUILD = false }, timeout_s = SLOW_S })
  assert(status == 0, ("%s\nexited with %d:\n%s%s"):format(script, status, out, err))
  return out
end

--- `install` puts kvroute somewhere under the directory that it is given, and returns the prefix.
local function describe_installation(title, install)
  describe(title, function()
    local prefix

    lazy_setup(function()
      prefix = install(process.temp_dir())
    end)

    --- In a new directory that holds `files`, with only the variables that a prefix outside the
    --- system's search paths needs.
    local function as_user(script, files)
      return shell([[
        prefix=$1 lua=$1/share/lua/5.1
        cd "$2"
        export PATH="$prefix/bin:$PATH" LUA_PATH="$lua/?.lua;$lua/?/init.lua;${LUA_PATH:-;}"
        pc=$(find "$prefix" -name kvroute.pc)
        export PKG_CONFIG_PATH="${pc%/*}" examples=$prefix/share/doc/kvroute/examples
      ]] .. script, prefix, process.temp_dir(files))
    end

    it("runs the demo", function()
      assert.matches(DEMO_END, as_user("kvroute demo"))
    end)

    it("runs a user's own spec", function()
      local out = as_user('luajit "$(command -v busted)" .', OWN_POLICY)
      assert.matches("1 success / 0 failures / 0 errors", out)
    end)

    it("runs a starter's spec with nothing but the PATH", function()
      local script = 'PATH="$1/bin:$PATH"; cd "$2"; ' .. STARTER
      assert.matches(STARTER_PASSED, shell(script, prefix, process.temp_dir()))
    end)

    it("has policies that load", function()
      as_user('kvroute check "$prefix/share/kvroute/policies"')
    end)

    it("embeds in C, through pkg-config and the versioned library", function()
      assert.equal(ROUTED, as_user([[
        cc -std=c11 -Wall -Wextra -Werror "$examples/embedding/route.c" -o route \
          $(pkg-config --cflags --libs kvroute) -Wl,-rpath,"$(pkg-config --variable=libdir kvroute)"
        readelf -d route | grep -qF '[libkvroute.so.0]'
        ./route]]))
    end)

    it("embeds a policy's queue in C", function()
      assert.equal(("sent\n"):rep(8) .. "held\nheld\nsent\nsent\n", as_user([[
        cc -std=c11 -Wall -Wextra -Werror "$examples/embedding/queue.c" -o queue \
          $(pkg-config --cflags --libs kvroute) -Wl,-rpath,"$(pkg-config --variable=libdir kvroute)"
        ./queue "$examples/policies/fair-shares"]]))
    end)

    it("embeds in LuaJIT", function()
      assert.equal(ROUTED, as_user('luajit "$examples/embedding/route.lua"'))
    end)

    it("has a man page with every command and flag", function()
      local page = process.read_file(prefix .. "/share/man/man1/kvroute.1"):gsub("\\%-", "-")
      local flags = 0
      for command in as_user("kvroute --help"):gmatch("\n  (%l+)") do
        local section = page:match('\n%.SS "kvroute ' .. command .. "(.-)\n%.S[SH]")
        assert(section, command)
        for flag in as_user("kvroute " .. command .. " --help"):gmatch("\n  (%-%-%S+)") do
          assert(flag == "--help" or section:find("\n.TP\n\\fB" .. flag .. "\\fI", 1, true), flag)
          flags = flags + 1
        end
      end
      assert.is_true(flags > 20)
    end)
  end)
end

if process.read_file(process.binary("CMakeCache.txt")):find("KVR_SANITIZE:BOOL=ON") then
  return -- nobody installs this build
end

if os.getenv("KVROUTE_UNPACKED") or not process.installed("dpkg-shlibdeps") then
  pending("the Debian package (needs dpkg-dev, and libraries that dpkg installed)")
else
  describe_installation("the Debian package", function(directory)
    local depends = shell([[
      cpack --config "$1" -B "$2" >&2
      dpkg-deb --extract "$2"/kvroute_*.deb "$2/root"
      dpkg-deb --field "$2"/kvroute_*.deb Depends]], process.binary("CPackConfig.cmake"), directory)
    assert.matches("libzmq5", depends)
    return directory .. "/root/usr"
  end)
end

if process.run({ "sh", "-c", "test -e .git && git rev-parse HEAD" }) ~= 0 then
  pending("a clone, built elsewhere (needs this to be a git checkout)")
else
  describe("a clone, built elsewhere", function()
    local directory

    -- It is moved afterwards, so that nothing installed can lean on where it was built.
    lazy_setup(function()
      directory = process.temp_dir()
      shell([[
        git clone --quiet . "$1/a clone"
        cd "$1/a clone"
        cmake -S . -B build -DCMAKE_BUILD_TYPE=None
        cmake --build build --parallel "$(nproc)"
        cmake --install build --prefix "$1/prefix"
        mv "$1/a clone" "$1/moved clone"]], directory)
    end)

    it("runs the demo and a starter's spec without being installed", function()
      local out = shell('PATH="$1/moved clone/build:$PATH"; cd "$2"; kvroute demo; ' .. STARTER,
        directory, process.temp_dir())
      assert.matches(DEMO_END, out)
      assert.matches(STARTER_PASSED, out)
    end)

    describe_installation("and installed", function() return directory .. "/prefix" end)
  end)
end
