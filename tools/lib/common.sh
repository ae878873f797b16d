# shellcheck shell=bash
# What the scripts in tools/ share. Sourcing it moves to the project's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Holds the programs that Debian does not package.
tool_cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvroute

say() {
    if [[ -t 2 && -z ${NO_COLOR:-} ]]; then
        printf '\033[1m==> %s\033[0m\n' "$*" >&2
    else
        printf '==> %s\n' "$*" >&2
    fi
}

fail() {
    say "$*"
    exit 1
}

# Prints the comment at the top of the running script if an argument asks for help.
offer_help() {
    if [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then
        sed -n '2,/^[^#]/s/^# \{0,1\}//p' "tools/${0##*/}"
        exit 0
    fi
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        printf '%s\n' "$output" >&2
        return 1
    }
}

# configure DIR [CMAKE_OPTION...]. A directory that is already configured keeps its generator.
configure() {
    local generator=""
    command -v ninja >/dev/null && generator=Ninja
    CMAKE_GENERATOR=$generator quietly cmake -S . -B "$@"
}

# build DIR [TARGET...], with its progress on a terminal.
build() {
    local command=(cmake --build "$1" --parallel "$(nproc)")
    (($# == 1)) || command+=(--target "${@:2}")
    say "Building in $1/"
    if [[ -t 1 ]]; then "${command[@]}"; else quietly "${command[@]}"; fi
}

# Lets `luajit` find this checkout's modules, and them the programs in build/.
use_checkout() {
    export KVROUTE_BUILD=$PWD/build LUA_PATH="./?.lua;./lua/?.lua;./lua/?/init.lua;${LUA_PATH:-;}"
}

# need_python FILE: installs its PyPI packages in a virtual environment, with programs in $python_bin.
python_bin=$tool_cache/python/bin
need_python() {
    [[ -x $python_bin/pip ]] || python3 -m venv "$tool_cache/python"
    quietly "$python_bin/pip" install -r "$1"
}

source tools/lib/counterparts.sh
source tools/lib/packages.sh
