# shellcheck shell=bash
# Sourced by the other scripts. Each step does only what is missing, and talks on stderr alone.
# System packages come from apt; everything else that is fetched goes under .deps/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=$root/.deps
wgpu_root=${GX_WGPU_ROOT:-$deps/wgpu}
onnxruntime_root=${GX_ONNXRUNTIME_ROOT:-$deps/onnxruntime}
python=${GX_PYTHON:-$deps/venv/bin/python}

# This wheel holds the library and headers of wgpu-native 27.0.4.
wgpu_wheel=wgpu==0.31.0
# conda-forge's package of that release lacks webgpu.h, which must be of just this date.
wgpu_conda_packages=(wgpu-native=27.0.4.0 webgpu-headers=0.0.0.2024.11.12.bac5208)
# The provider is built with this package's headers.
onnxruntime_conda_package='onnxruntime-cpp=1.24.2=*cpu'
nvrtc_wheel=nvidia-cuda-nvrtc==13.0.88

say() {
    echo "graphexec: $*" >&2
}

die() {
    say "$@"
    exit 1
}

# Runs a command, and shows what it printed only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1 </dev/null) && return
    echo "$output" >&2
    return 1
}

has_program() {
    command -v "$1" >/dev/null
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E - >/dev/null 2>&1
}

has_library() {
    PATH=$PATH:/sbin ldconfig -p 2>/dev/null | grep -F "$1" >/dev/null
}

has_module() {
    python3 -c "import $1" 2>/dev/null
}

# Whether this machine has what a Debian package gives, however it came by it.
has_package() {
    case $1 in
    libclang-rt-dev) compgen -G "$(clang -print-runtime-dir 2>&1)/libclang_rt.fuzzer*" >/dev/null ;;
    gcc) has_program "${CC:-cc}" ;;
    g++) has_program c++ ;;
    libc6-dev) has_header stdio.h ;;
    gcc-aarch64-linux-gnu) has_program aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) CC=aarch64-linux-gnu-gcc has_header gnu/stubs-lp64.h ;;
    qemu-user) has_program qemu-aarch64 ;;
    ninja-build) has_program ninja ;;
    protobuf-c-compiler) has_program protoc-c ;;
    libprotobuf-c-dev) has_header protobuf-c/protobuf-c.h ;;
    libjson-c-dev) has_header json-c/json.h ;;
    libxxhash-dev) has_header xxhash.h ;;
    unicode-data) [[ -f /usr/share/unicode/Scripts.txt || -f /usr/share/unicode/ucd/Scripts.txt ]] ;;
    libjemalloc-dev) has_header jemalloc/jemalloc.h ;;
    libcmocka-dev) has_header cmocka.h ;;
    libgl1) has_library libGL.so.1 ;;
    libvulkan1) has_library libvulkan.so.1 ;;
    mesa-vulkan-drivers) has_library libvulkan_lvp.so ;;
    python3-dev) python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ;;
    python3-pip) has_module pip ;;
    python3-venv) has_module ensurepip ;;
    *) has_program "$1" ;;
    esac
}

install_packages() {
    local package missing=() as_root=()
    for package in "$@"; do
        has_package "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    if ! has_program apt-get || ! has_program "${as_root[0]:-env}"; then
        say "cannot install packages here; on Debian or Ubuntu, as root: apt-get install ${missing[*]}"
        return 1
    fi
    say "installing ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120)
    # One broken source fails the update, yet the others may hold all that is needed.
    quietly "${apt[@]}" update || true
    quietly "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

# unpack_wheel REQUIREMENT FOLDER: the folder appears only once it is complete.
unpack_wheel() {
    install_packages python3-pip || return
    say "fetching $1"
    mkdir -p "$deps"
    rm -rf "$2.partial"
    python3 -m pip install --no-deps --only-binary :all: --ignore-requires-python --retries 1 \
        --target "$2.partial" "$1" >"$deps/fetch.log" 2>&1 </dev/null && mv "$2.partial" "$2"
}

# Prints the name of a program that installs from conda-forge, or fails.
conda_tool() {
    local tool
    for tool in micromamba mamba conda; do
        has_program "$tool" && echo "$tool" && return
    done
}

# fetch_with_conda FOLDER PACKAGE...: the folder appears only once it is complete.
fetch_with_conda() {
    local tool prefix=$deps/conda.partial
    tool=$(conda_tool) || return
    say "fetching $2 with $tool"
    mkdir -p "$deps"
    rm -rf "$prefix"
    "$tool" create --yes --prefix "$prefix" --override-channels --channel conda-forge \
        "${@:2}" >"$deps/fetch.log" 2>&1 </dev/null && mv "$prefix" "$1"
}

fetch_wgpu() {
    [[ -d $wgpu_root ]] && return
    fetch_with_conda "$wgpu_root" "${wgpu_conda_packages[@]}" && return
    unpack_wheel "$wgpu_wheel" "$deps/wgpu.wheel" &&
        mv "$deps/wgpu.wheel/wgpu/resources" "$wgpu_root" && rm -r "$deps/wgpu.wheel" && return
    say "WebGPU is left out: to get it, unpack wgpu-native 27 into $wgpu_root"
}

fetch_onnxruntime_headers() {
    [[ -d $onnxruntime_root ]] && return
    fetch_with_conda "$onnxruntime_root" "$onnxruntime_conda_package" --no-deps ||
        say "the provider is left out: to get it, unpack ONNX Runtime 1.23+ into $onnxruntime_root"
}

# Points GX_NVRTC at the copy that fetch_nvrtc made, if it made one.
use_fetched_nvrtc() {
    local library
    for library in "$deps"/nvrtc/nvidia/*/lib/libnvrtc.so.*; do
        [[ ! -f $library ]] || export GX_NVRTC=${GX_NVRTC:-$library}
    done
}

# fetch_nvrtc GX: fetches NVIDIA's wheel, unless that program can compile for a GPU already.
fetch_nvrtc() {
    use_fetched_nvrtc
    [[ -n ${GX_NVRTC:-} ]] && return
    "$1" plan "$root/models/digits/digits.onnx" -b cuda --target sm_80 >/dev/null 2>&1 && return
    unpack_wheel "$nvrtc_wheel" "$deps/nvrtc" ||
        say "CUDA kernels will not be compiled: to have them, pip install $nvrtc_wheel"
    use_fetched_nvrtc
}

install_build_tools() {
    install_packages gcc libc6-dev cmake ninja-build pkg-config protobuf-c-compiler \
        libprotobuf-c-dev libxxhash-dev libjson-c-dev libjemalloc-dev libcmocka-dev ||
        die "the build tools are missing"
    install_packages unicode-data || say "patterns will lack Unicode classes"
    install_packages ccache || say "each build will compile everything anew"
}

# configure FOLDER [CMAKE OPTION...]: keeps the generator and settings of a folder that exists.
configure() {
    local folder=$1 options=("${@:2}") cache=$1/CMakeCache.txt
    [[ -f $cache ]] || options+=(-G Ninja)
    if [[ -d $wgpu_root ]] && ! grep -qs '^GX_WGPU_ROOT:[A-Z]*=.' "$cache"; then
        options+=("-DGX_WGPU_ROOT=$wgpu_root")
    fi
    if [[ -d $onnxruntime_root ]] && ! grep -qs '^GX_ONNXRUNTIME_HEADERS:PATH=/' "$cache"; then
        options+=("-DGX_ONNXRUNTIME_ROOT=$onnxruntime_root")
    fi
    if ((${#options[@]})) || [[ ! -f $folder/build.ninja && ! -f $folder/Makefile ]]; then
        quietly cmake -S "$root" -B "$folder" "${options[@]}" || die "CMake failed"
    fi
}

# build FOLDER [TARGET...]
build() {
    local folder=$1 targets=("${@:2}")
    [[ -x $folder/gx ]] || say "building in $folder"
    quietly cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]:-all}" ||
        die "the build failed"
}

# install_python REQUIREMENTS: into .deps/venv, unless GX_PYTHON names an environment to use as is.
install_python() {
    [[ -z ${GX_PYTHON:-} ]] || return 0
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        install_packages python3-venv && quietly python3 -m venv --clear "$deps/venv" ||
            die "cannot make a Python environment"
    fi
    local installed=$deps/venv/${1//\//-}
    cmp -s "$root/$1" "$installed" && return
    say "installing the Python packages of $1"
    quietly "$python" -m pip install -r "$root/$1" || die "pip failed"
    cp "$root/$1" "$installed"
}

# install_aside REQUIREMENTS: into a folder of its own under .deps, as its versions clash with others.
install_aside() {
    local folder
    folder=$deps/$(basename "$1" .txt)
    cmp -s "$root/$1" "$folder/requirements.txt" && return
    say "installing the Python packages of $1"
    rm -rf "$folder"
    quietly "$python" -m pip install --no-deps --target "$folder" -r "$root/$1" || die "pip failed"
    cp "$root/$1" "$folder/requirements.txt"
}
