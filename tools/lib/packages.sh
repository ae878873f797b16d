# shellcheck shell=bash
# Installs what packages.txt lists.

# Prints the entries of the given jobs, one a line.
listed_packages() {
    local job
    for job in "$@"; do
        awk -v job="$job" '$1 == job { for (i = 2; i <= NF; i++) print $i }' tools/lib/packages.txt
    done | sort -u
}

is_installed() {
    local name
    for name in ${1//[|?]/ }; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null) == installed* ]] && return
    done
    return 1
}

# Prints the alternative that this release has, or nothing for an optional entry that it lacks.
installable_name() {
    local name
    for name in ${1//[|?]/ }; do
        if LC_ALL=C apt-cache policy "$name" | grep 'Candidate: [0-9]' >/dev/null; then
            echo "$name"
            return
        fi
    done
    [[ $1 == *\? ]] || fail "apt has no package $1. On Ubuntu, enable the universe component."
}

install_packages() {
    local entry names=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update || say "Some package lists could not be updated; trying with the others."
    for entry in "$@"; do
        entry=$(installable_name "$entry") || exit
        names+=(${entry:+"$entry"})
    done
    quietly "${apt[@]}" install -y --no-install-recommends "${names[@]}"
}

# need JOB...: installs the jobs' missing packages, and says so first.
need() {
    local entry missing=()
    if ! command -v apt-get >/dev/null; then
        say "This system has no apt, so install the equivalents of tools/lib/packages.txt yourself."
        return
    fi
    for entry in $(listed_packages "$@"); do
        is_installed "$entry" || missing+=("$entry")
    done
    ((${#missing[@]} > 0)) || return 0
    say "Installing missing system packages: ${missing[*]//\?/}"
    install_packages "${missing[@]}"
}
