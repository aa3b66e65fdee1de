# shellcheck shell=bash disable=SC2034,SC2154
# The latest release as a contestant of `./dev compare`. Sourced by ./dev, with which it shares
# variables.

# build_baseline_library COMMIT FOLDER: optimised as today's is. A release never changes, so once.
build_baseline_library() {
  [[ ! -e $2/build/libtensorwire.so ]] || return 0
  extract_release "$1" "$2/source"
  source_tree=$2/source configure "$2/build" -Dbuildtype=release -Dcommand=disabled \
    -Dexamples=disabled -Dtests=disabled
  ninja -C "$2/build"
}

# Links today's contestant to that library, so that only the libraries differ. Sets $baseline to the
# program, whose folder is named for the release.
build_baseline() {
  local commit folder compiler harness=$release/perf/compare
  commit=$(list_releases | tail -n 1)
  folder=$build_root/baseline/${commit:0:7}
  baseline=$folder/compare-tensorwire
  build_baseline_library "$commit" "$folder"
  [[ $harness/compare-tensorwire -nt $baseline ]] || return 0
  read -ra compiler <<<"${CXX:-c++}"
  "${compiler[@]}" -std=c++20 -O3 -pthread "-I$folder/source/include" \
    "$root/perf/compare/tensorwire.cpp" "$harness/libcompare-driver.a" "-L$folder/build" \
    -ltensorwire "-Wl,--disable-new-dtags,-rpath,\$ORIGIN/build" -o "$baseline"
}
