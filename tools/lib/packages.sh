# shellcheck shell=bash
# Installs what packages.txt lists.
source tools/lib/unpack.sh
use_unpacked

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
        [[ -e $unpacked/apt/unpacked/$name ]] && return
    done
    return 1
}

# installable_name ENTRY [APT_OPTION...]
# Prints the alternative that this release has, or nothing for an optional entry that it lacks.
installable_name() {
    local name
    for name in ${1//[|?]/ }; do
        if LC_ALL=C apt-cache "${@:2}" policy "$name" | grep 'Candidate: [0-9]' >/dev/null; then
            echo "$name"
            return
        fi
    done
    [[ $1 == *\? ]] || fail "apt has no package $1. On Ubuntu, enable the universe component."
}

# It asks for a password only on a terminal.
can_sudo() {
    command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }
}

install_packages() {
    local entry names=() options=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get)
    if ((EUID != 0)) && can_sudo; then
        apt=(sudo "${apt[@]}")
    elif ((EUID != 0)); then
        say "Without root or sudo, they are unpacked in $unpacked instead"
        mkdir -p "$unpacked"/apt/{lists/partial,archives/partial,unpacked}
        options=("${unpacked_apt_options[@]}")
    fi
    quietly "${apt[@]}" "${options[@]}" update || say "Going on with the package lists at hand"
    for entry in "$@"; do
        entry=$(installable_name "$entry" "${options[@]}") || exit
        names+=(${entry:+"$entry"})
    done
    if ((${#names[@]} > 0 && ${#options[@]} > 0)); then
        unpack_packages "${names[@]}"
        use_unpacked
    elif ((${#names[@]} > 0)); then
        quietly "${apt[@]}" install -y --no-install-recommends "${names[@]}"
    fi
}

# need JOB...: installs the jobs' missing packages, and says so first.
need() {
    local entry missing=()
    if ! command -v apt-get >/dev/null; then
        say "This system has no apt, so install the equivalents of tools/lib/packages.txt yourself."
        return
    fi
    while read -r entry; do
        is_installed "$entry" || missing+=("$entry")
    done < <(listed_packages "$@")
    ((${#missing[@]} > 0)) || return 0
    say "Installing missing system packages: ${missing[*]//\?/}"
    install_packages "${missing[@]}"
}
