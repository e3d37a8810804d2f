# shellcheck shell=bash
# Sourced after setup.sh: the tools and sources of the build for browsers.

web_tools=${GX_WEB_TOOLS:-$deps/web-tools}
web_sources=${GX_WEB_SOURCES:-$deps/web-sources}
web_conda_packages=(emscripten=4.0.9 typescript=5.9 biome=2.4)

# A conda environment cannot be moved, so a file in it tells that it is complete.
fetch_web_tools() {
    local tool stamp=$web_tools/graphexec-packages
    [[ $(cat "$stamp" 2>/dev/null) != "${web_conda_packages[*]}" ]] || return 0
    tool=$(conda_tool) ||
        die "micromamba is missing: the web build takes Emscripten from conda-forge, with" \
            "micromamba, mamba or conda. Install one of them, then try again"
    say "fetching ${web_conda_packages[*]} with $tool"
    local verb=create
    [[ ! -d $web_tools/conda-meta ]] || verb=install
    quietly "$tool" "$verb" --yes --prefix "$web_tools" --override-channels --channel conda-forge \
        "${web_conda_packages[@]}" || die "$tool could not fetch Emscripten"
    echo "${web_conda_packages[*]}" >"$stamp"
}

# download_sources FOLDER PACKAGE...: from the archives that give this machine its own packages,
# so that they match its protoc-c. apt's settings and lists stay as they are.
download_sources() {
    local folder=$1 entry
    local apt=(apt-get -o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder")
    mkdir -p "$folder/lists/partial"
    for entry in /etc/apt/sources.list /etc/apt/sources.list.d/*.list; do
        [[ ! -f $entry ]] || sed -n 's/^deb\([[:space:]]\)/deb-src\1/p' "$entry"
    done >"$folder/sources.list"
    mkdir -p "$folder/parts"
    for entry in /etc/apt/sources.list.d/*.sources; do
        [[ ! -f $entry ]] || sed 's/^Types:.*/Types: deb-src/' "$entry" >"$folder/parts/${entry##*/}"
    done
    apt+=(-o "Dir::Etc::SourceParts=$folder/parts")
    quietly "${apt[@]}" update || true
    (cd "$folder" && quietly "${apt[@]}" source --download-only "${@:2}")
}

fetch_web_sources() {
    [[ ! -d $web_sources/protobuf-c || ! -d $web_sources/json-c ]] || return 0
    local name archive draft=$deps/web-sources.partial
    say "fetching the sources of protobuf-c and json-c"
    rm -rf "$draft"
    has_program apt-get && download_sources "$draft" protobuf-c json-c ||
        die "apt cannot fetch the sources of protobuf-c and json-c: unpack them into" \
            "$web_sources/protobuf-c and $web_sources/json-c"
    mkdir -p "$web_sources"
    for name in protobuf-c json-c; do
        mkdir "$draft/$name"
        for archive in "$draft/$name"_*.orig.tar.*z; do
            tar -xf "$archive" -C "$draft/$name" --strip-components 1 --no-same-owner
        done
        [[ -d $web_sources/$name ]] || mv "$draft/$name" "$web_sources/"
    done
    rm -rf "$draft"
}

# Runs a command with Emscripten, tsc and Biome on its path.
with_web_tools() {
    CONDA_PREFIX=$web_tools PATH=$web_tools/bin:$PATH "$@"
}
