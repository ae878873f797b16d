# shellcheck shell=bash disable=SC2154 # common.sh sets tool_cache and python_bin
# The real gateways, Kubernetes programs and language server that some specs run against. Without
# them those specs are skipped.

counterparts=$tool_cache/counterparts

# Installing nginx's Lua module would replace LuaJIT with another build, so it is only unpacked.
unpack_nginx() {
    local folder=$counterparts/nginx file
    [[ ! -x $folder/usr/sbin/nginx ]] || return 0
    say "Unpacking nginx in $folder"
    mkdir -p "$folder"
    quietly apt-get update
    (cd "$folder" && quietly apt-get download nginx libnginx-mod-http-lua libnginx-mod-http-ndk \
        lua-resty-core lua-resty-lrucache libluajit2-5.1-2) || return
    for file in "$folder"/*.deb; do
        dpkg-deb --extract "$file" "$folder"
    done
}

install_kubernetes() {
    [[ ! -x $counterparts/kubernetes/bin/helm ]] || return 0
    say "Installing kube-apiserver, etcd, kubectl and helm from conda-forge in $counterparts"
    quietly micromamba create -y -p "$counterparts/kubernetes" -c conda-forge \
        kubernetes-server kubernetes-client etcd kubernetes-helm
}

install_language_server() {
    use_counterparts
    ! command -v lua-language-server >/dev/null || return 0
    command -v micromamba >/dev/null ||
        fail "Install lua-language-server, or micromamba for this script to fetch it with."
    say "Installing lua-language-server from conda-forge in $tool_cache"
    quietly micromamba create -y -p "$tool_cache/luals" -c conda-forge lua-language-server
}

install_counterparts() {
    unpack_nginx && install_kubernetes && install_language_server
}

# Lets the specs find those that are installed. Envoy comes with tools/lib/requirements.txt.
use_counterparts() {
    local envoy=("$tool_cache"/python/lib/python*/site-packages/envoy/_bin/envoy)
    [[ ! -x ${envoy[0]} ]] || export ENVOY=${ENVOY:-${envoy[0]}}
    [[ ! -x $python_bin/python ]] || export KVROUTE_PYTHON=${KVROUTE_PYTHON:-$python_bin/python}
    PATH=$PATH:$counterparts/nginx/usr/sbin:$counterparts/kubernetes/bin:$tool_cache/luals/bin
}
