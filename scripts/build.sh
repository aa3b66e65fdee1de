# shellcheck shell=bash disable=SC2034,SC2154
# Configures builds and runs their tests. Sourced by ./dev, with which it shares variables.

release=$build_root/release
all_parts=(-Dcommand=enabled -Dexamples=enabled -Dtests=enabled)
quick_tests=(--no-suite slow --no-suite rdma --no-suite cuda)
# The simulator, whose tests are the suite `core`, has one thread.
tsan_tests=("${quick_tests[@]}" --no-suite core)
cuda_tests=(--suite cuda --no-suite rdma)
# A unity size that holds any target whole: the least work for a build that nobody edits.
one_unit=200
# What `meson test` runs under, if anything.
test_launcher=()

# if_brief TEXT: prints it if the longest variants of tests are to be left out.
if_brief() {
  [[ -z ${DEV_BRIEF:-} ]] || echo "$1"
}

# configure FOLDER OPTION...: does nothing if the build has these options already. $source_tree,
# $unity and $unity_size may be set for the call.
configure() {
  local folder=$1 again=() kept=()
  # Most of the compiler's time goes in headers, so sources are compiled many to a unit.
  set -- "-Dunity_size=${unity_size:-14}" "-Dunity=${unity:-on}" "${@:2}" -Dverbs=enabled \
    -Dcuda=enabled "-Dcuda-headers=$cuda_headers"
  if [[ -f $folder/build.ninja ]]; then
    again=(--reconfigure)
    if [[ -f $folder/dev-options ]]; then
      printf '%s\n' "$@" | grep -qvxFf "$folder/dev-options" || return 0
      # Meson remembers the options that are not given again.
      mapfile -t kept < <(printf '^%s=\n' "${@%%=*}" | grep -vf - "$folder/dev-options")
    fi
  fi
  rm -f "$folder/dev-options"
  meson setup "${again[@]}" "$@" "$folder" "${source_tree:-$root}"
  printf '%s\n' "${kept[@]}" "$@" >"$folder/dev-options"
}

configure_release() {
  local werror=false
  [[ ${CI:-} != true ]] || werror=true
  configure "$release" -Dbuildtype=release "-Dwerror=$werror" "$@"
}

# What the library, the command and the tests need.
need_all_parts() {
  need_build_tools "${command_packages[@]}" "${test_packages[@]}"
}

# The library and the command: all that is installed.
build_command() {
  need_build_tools "${command_packages[@]}"
  configure_release -Dcommand=enabled
  ninja -C "$release" perf/tensorwire
}

build_release() {
  need_all_parts
  configure_release "${all_parts[@]}"
  ninja -C "$release"
}

# run_meson_tests FOLDER [ARGS]: builds only what the chosen tests need, and counts their cases.
run_meson_tests() {
  local folder=$1 status=0
  shift
  python3 "$root/scripts/count_tests.py" clear "$folder"
  "${test_launcher[@]}" meson test -C "$folder" --print-errorlogs \
    ${LEFT_OUT:+"--wrapper=$root/scripts/leave-out.sh"} "$@" || status=$?
  python3 "$root/scripts/count_tests.py" meson "$folder" --status "$status"
}

# build_meson_tests FOLDER [ARGS]: builds what the chosen tests need, and runs none.
build_meson_tests() {
  meson test -C "$1" --wrapper true "${@:2}"
}

# configure_sanitized NAME SANITIZERS OPTION...
configure_sanitized() {
  need_all_parts
  # Optimising would cost the compiler more time than it saved the tests.
  # -g1 is enough for reports to name lines. Warnings are not errors here, since
  # instrumented code gives false ones.
  unity_size=$(if_brief "$one_unit") configure "$build_root/$1" "${@:3}" -Doptimization=0 \
    -Ddebug=false "-Db_sanitize=$2" -Db_lundef=false \
    '-Dcpp_args=-g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -DTENSORWIRE_ASSERTIONS'
  # The optimised build runs the long searches.
  export TENSORWIRE_TEST_SEEDS=${TENSORWIRE_TEST_SEEDS:-40}
}

configure_asan() {
  # Some tests preload a shim, which then comes before the sanitizer's own library.
  export ASAN_OPTIONS="detect_stack_use_after_return=1:verify_asan_link_order=0:${ASAN_OPTIONS:-}"
  export UBSAN_OPTIONS="halt_on_error=1:print_stacktrace=1:${UBSAN_OPTIONS:-}"
  local command=enabled
  [[ -z ${DEV_BRIEF:-} ]] || command=disabled
  configure_sanitized asan address,undefined "-Dcommand=$command" -Dexamples=disabled -Dtests=enabled
}

configure_tsan() {
  export TSAN_OPTIONS="halt_on_error=1:second_deadlock_stack=1:${TSAN_OPTIONS:-}"
  # ThreadSanitizer cannot start where the kernel randomises more than 28 bits of an address.
  # Some containers forbid turning that off.
  if setarch -R true 2>/dev/null; then
    test_launcher=(setarch -R)
  fi
  # The command and the examples would take a third of the time, and have few threads.
  configure_sanitized tsan thread -Dcommand=disabled -Dexamples=disabled -Dtests=enabled
}

# run_sanitized NAME [ARGS]: leaves out some cases beside those in $LEFT_OUT.
run_sanitized() {
  # These routes run the same code as their twins on another transport.
  local twins='*/unix_*:*/tcp_cma_*:*/tcp_mapped_*:*/tcp_local_*:*/shm_lanes_*'
  # These run the same code as their smaller kin, only more often.
  local bulky='*.ManyScatteredPieces*:*.AHundredThousand*:*.AThousandWrites*:*UpToTheLimit'
  LEFT_OUT=$twins:${LEFT_OUT:-}:$(if_brief "$bulky") \
    run_meson_tests "$build_root/$1" --timeout-multiplier 3 "${@:2}"
}

# count_pytest COMMAND...: runs a command that starts pytest, and counts its cases.
count_pytest() {
  local report=$build_root/pytest.xml status=0
  rm -f "$report"
  "$@" -p no:cacheprovider --junitxml "$report" || status=$?
  python3 "$root/scripts/count_tests.py" junit "$report" --status "$status"
}

# run_pytest FOLDER [ARGS]
run_pytest() {
  need_python_tools
  count_pytest "$tools/bin/pytest" "$root/$1" "${@:2}"
}
