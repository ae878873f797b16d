-- The Python that runs OpenAI's client for the specs.

local process = require("tests.support.process")

local FINDS_OPENAI = "import importlib.util as u, sys; sys.exit(not u.find_spec('openai'))"

local openai = {
  PYTHON = os.getenv("KVROUTE_PYTHON") or "python3",
  MISSING = "needs the package `openai`, in python3 or in $KVROUTE_PYTHON",
}

function openai.installed()
  return process.installed(openai.PYTHON)
    and process.run({ openai.PYTHON, "-c", FINDS_OPENAI }) == 0
end

return openai
