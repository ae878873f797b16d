# shellcheck shell=bash disable=SC2154 # common.sh sets tool_cache
# For a user who cannot be root: downloads packages with apt, and unpacks them in the user's cache.

unpacked=$tool_cache/packages
unpacked_apt_options=(-o "Dir::State::lists=$unpacked/apt/lists" -o "Dir::Cache=$unpacked/apt"
    -o Debug::NoLocking=1)

# A link may name its target by an absolute path, or expect it beside itself though the system has
# it. Points each at whichever of the two copies exists.
mend_links() {
    local link target
    while IFS= read -rd '' link; do
        target=$(realpath -ms "$(dirname "${link#"$unpacked"}")/$(readlink "$link")")
        [[ $(readlink "$link") != /* ]] || target=$(readlink "$link")
        [[ ! -e $unpacked$target && ! -L $unpacked$target ]] || target=$unpacked$target
        [[ ! -e $target && ! -L $target ]] || ln -sfn "$target" "$link"
    done < <(find "$unpacked" -xtype l -print0)
}

# unpack_packages NAME...: with what they need and the system lacks.
unpack_packages() {
    local file
    quietly apt-get "${unpacked_apt_options[@]}" install -y --download-only \
        --no-install-recommends "$@"
    for file in "$unpacked"/apt/archives/*.deb; do
        dpkg-deb --extract "$file" "$unpacked"
    done
    mend_links
    [[ ! -x $unpacked/usr/bin/gcc ]] || ln -sf gcc "$unpacked/usr/bin/cc"
    # pkg-config's files, and the C library's linker scripts, hold absolute paths.
    find "$unpacked" -name '*.pc' -type f \
        -exec sed -Ei "s#(=|-[IL]|-isystem )/usr#\1$unpacked/usr#g" {} +
    find "$unpacked" -name 'lib[cm].so' -type f \
        -exec sed -Ei "s# (/usr/[^ ]*\.a)# $unpacked\1#g" {} +
    (cd "$unpacked/apt/unpacked" && touch -- "$@")
}

# Lets the tools find what was unpacked. What they build remembers where the libraries are.
use_unpacked() {
    [[ -d $unpacked/usr && ${KVROUTE_UNPACKED:-} != "$unpacked" ]] || return 0
    local usr=$unpacked/usr triplet libraries
    triplet=$(uname -m)-linux-gnu
    libraries=$usr/lib/$triplet:$unpacked/lib/$triplet:$usr/lib
    export KVROUTE_UNPACKED=$unpacked PATH=$usr/bin:$PATH CMAKE_PREFIX_PATH=$usr
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export LIBRARY_PATH=$libraries C_INCLUDE_PATH=$usr/include/$triplet:$usr/include
    export LDFLAGS="-Wl,--disable-new-dtags,-rpath,$libraries ${LDFLAGS:-}"
    export PKG_CONFIG_PATH=$usr/lib/$triplet/pkgconfig:$usr/share/pkgconfig
    export LUA_PATH="$usr/share/lua/5.1/?.lua;$usr/share/lua/5.1/?/init.lua;;"
    export LUA_CPATH="$usr/lib/$triplet/lua/5.1/?.so;;"
}
