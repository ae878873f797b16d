std = "luajit"
max_line_length = 100
exclude_files = { "build*/" }
files["**/*_spec.lua"] = { std = "+busted" }
