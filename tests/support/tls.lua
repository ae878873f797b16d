-- A certificate for loopback, and TLS for the specs' clients.
--
-- With KVROUTE_TLS=1, every proxy that a spec starts speaks TLS.

local process = require("tests.support.process")

local tls = { everywhere = os.getenv("KVROUTE_TLS") == "1" }

--- Writes a new self-signed certificate for localhost and 127.0.0.1. Returns the two paths.
function tls.make(folder)
  local cert, key = folder .. "/tls.crt", folder .. "/tls.key"
  local status, _, log = process.run({
    "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
    "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1",
    "-out", cert, "-keyout", key,
  })
  assert(status == 0, log)
  return cert, key
end

local shared

--- The certificate that the specs share, and its key.
function tls.files()
  shared = shared or { tls.make(process.temp_dir()) }
  return unpack(shared)
end

--- The flags that turn TLS on for "proxy" or "control".
function tls.flags(port)
  local cert, key = tls.files()
  return "--tls", port, "--tls-cert", cert, "--tls-key", key
end

--- Returns a socket like LuaSocket's, after a verified handshake; or nil and the reason.
function tls.wrap(tcp, timeout_s, ca_file)
  local secure = assert(require("ssl").wrap(tcp, {
    mode = "client", protocol = "any", verify = "peer", cafile = ca_file,
  }))
  secure:settimeout(timeout_s)
  local ok, failure = secure:dohandshake()
  if not ok then
    secure:close()
  end
  return ok and secure or nil, failure
end

return tls
