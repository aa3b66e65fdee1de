# shellcheck shell=bash disable=SC2034,SC2154
# Builds earlier releases from git history, and tests today's code against them. Sourced by ./dev,
# with which it shares variables.

list_releases() {
  grep '^[0-9a-f]' "$root/tests/released/releases.txt"
}

# Fails, and gives the remedy, unless git history has every release.
have_releases() {
  local commit
  need git
  for commit in $(list_releases); do
    if ! git -C "$root" cat-file -e "$commit^{commit}" 2>/dev/null; then
      say "git history lacks the release $commit. In a shallow clone, run 'git fetch --unshallow';" \
        "in a copy with no history, clone the repository"
      return 1
    fi
  done
}

# extract_release COMMIT FOLDER
extract_release() {
  [[ ! -d $2 ]] || return 0
  rm -rf "$2.new"
  mkdir -p "$2.new"
  git -C "$root" archive "$1" | tar -x -C "$2.new"
  mv "$2.new" "$2"
}

# build_peer FOLDER: tests/released/peer.cpp, on the library of the release in FOLDER.
build_peer() {
  local source=$root/tests/released/peer.cpp compiler
  [[ $source -nt $1/peer || ${source%/*}/expect.h -nt $1/peer ]] || return 0
  read -ra compiler <<<"${CXX:-c++}"
  "${compiler[@]}" -std=c++20 -pthread "-I$1/source/include" "$source" "-L$1/build" -ltensorwire \
    "-Wl,--disable-new-dtags,-rpath,$1/build" -o "$1/peer"
}

# build_releases [module]: each release's library, command and peer, and if asked its Python package.
# Exports their folders, oldest first, as $TENSORWIRE_TEST_RELEASES.
build_releases() {
  local commit folder folders=() options=() targets=(perf/tensorwire)
  have_releases || exit 1
  need_build_tools "${command_packages[@]}"
  if [[ $# -gt 0 ]]; then
    need_python_module_tools
    options=("${python_module[@]}")
    targets+=(python-package)
  fi
  for commit in $(list_releases); do
    folder=$build_root/released/${commit:0:7}
    extract_release "$commit" "$folder/source"
    # Releases may share a soname, and Meson's tests have today's library in LD_LIBRARY_PATH. That
    # comes before a RUNPATH, but after the RPATH which the linker's flag makes.
    source_tree=$folder/source unity_size=$one_unit configure "$folder/build" -Dbuildtype=plain \
      -Dcommand=enabled -Dexamples=disabled -Dtests=disabled \
      -Dcpp_link_args=-Wl,--disable-new-dtags "${options[@]}"
    ninja -C "$folder/build" "${targets[@]}"
    build_peer "$folder"
    folders+=("$folder")
  done
  TENSORWIRE_TEST_RELEASES=$(IFS=: && echo "${folders[*]}")
  export TENSORWIRE_TEST_RELEASES
}

# For suites that have other tests to run. Without history, those of the releases skip.
build_releases_if_known() {
  if have_releases; then
    build_releases
  fi
}

suite_released() {
  local python=$python_environment/bin/python
  need binutils util-linux
  build_releases module
  build_python perf/tensorwire tests/released/{peer,wire_test} tests/cuda/standin/libcuda.so.1
  if need_torch; then
    python=$torch_python
    build_torch_backend
    export TENSORWIRE_TEST_TORCH_BACKEND=$torch_backend
  fi
  count_pytest env "TENSORWIRE_BUILD=$release" "$python" -m pytest "$root/tests/released" "$@"
}
