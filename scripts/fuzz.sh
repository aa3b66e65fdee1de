# shellcheck shell=bash disable=SC2154
# Builds and runs the fuzzers of tests/fuzz. Sourced by ./dev, with which it shares variables.

fuzz_root=$build_root/fuzz
fuzz_seed=${TENSORWIRE_FUZZ_SEED:-1}
# A few seconds for each target.
fuzz_runs=8000

# Not by Meson: this takes clang, and only the sources that do no I/O. Two units, one for each of
# two cores, parse the headers only twice.
build_fuzzer() {
  local file modules=(fmt libsodium)
  need clang libclang-rt-dev llvm ninja-build pkg-config libfmt-dev libsodium-dev
  mkdir -p "$fuzz_root"
  (
    cd "$root" || exit
    printf '#include "%s"\n' core/{wire,session}/*.cpp core/path/path_set.cpp \
      core/base/status.cpp platform/{copy,error,cuda_absent}.cpp channels/copy_channel.cpp \
      channels/stream/stream.cpp transport/shm/ring.cpp >"$fuzz_root/library.new"
    printf '#include "%s"\n' tests/fuzz/*.cpp >"$fuzz_root/targets.new"
  )
  for file in "$fuzz_root"/{library,targets}; do
    cmp -s "$file.new" "$file.cpp" || cp "$file.new" "$file.cpp"
  done
  cat >"$fuzz_root/build.ninja" <<END
sanitizers = -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
rule compile
  command = clang++ -std=c++20 -O1 -gline-tables-only -fno-omit-frame-pointer \$sanitizers \$
      -D_GLIBCXX_ASSERTIONS -DTENSORWIRE_ASSERTIONS \$
      -I'$root' -I'$root/include' $(pkg-config --cflags "${modules[@]}") \$
      '-DTENSORWIRE_VERSION=""' -MD -MF \$out.d -c \$in -o \$out
  depfile = \$out.d
  deps = gcc
rule link
  command = clang++ \$sanitizers \$in $(pkg-config --libs "${modules[@]}") -o \$out
build library.o: compile library.cpp
build targets.o: compile targets.cpp
build fuzzer: link library.o targets.o
END
  ninja -C "$fuzz_root"
}

run_fuzzer() {
  local launcher=()
  # The sanitizers of clang 14 may crash at start where the kernel randomises 32 bits of an address.
  ! setarch -R true 2>/dev/null || launcher=(setarch -R)
  UBSAN_OPTIONS="print_stacktrace=1:${UBSAN_OPTIONS:-}" "${launcher[@]}" "$fuzz_root/fuzzer" "$@"
}

# fuzz TARGET CORPUS [FLAG...]
fuzz() {
  mkdir -p "$2"
  run_fuzzer "--target=$1" "--seeds=$2" "-artifact_prefix=$fuzz_root/$1-" -max_len=4096 \
    -len_control=10 -timeout=60 -malloc_limit_mb=256 "${@:3}" "$2"
}

suite_fuzz() {
  local target targets passed=0 failed=0
  build_fuzzer
  targets=${*:-$(run_fuzzer --list)}
  for target in $targets; do
    rm -rf "$fuzz_root/short"
    if fuzz "$target" "$fuzz_root/short" "-seed=$fuzz_seed" "-runs=$fuzz_runs" -reload=0 \
      2>"$fuzz_root/log"; then
      echo "$target: $(grep DONE "$fuzz_root/log")"
      passed=$((passed + 1))
    else
      grep -v '^#[0-9]*\s*\(NEW\|REDUCE\)' "$fuzz_root/log"
      echo "FAILED fuzz $target: to repeat it, $fuzz_root/fuzzer --target=$target INPUT"
      failed=$((failed + 1))
    fi
  done
  echo "$passed passed, $failed failed, 0 skipped"
  [[ $failed -eq 0 ]]
}

command_fuzz() {
  local target targets='' seconds=600
  [[ $# -eq 0 || $1 == [0-9-]* ]] || { targets=$1 && shift; }
  [[ $# -eq 0 || $1 == -* ]] || { seconds=$1 && shift; }
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "usage: ./dev fuzz [TARGET] [SECONDS] [LIBFUZZER_FLAG...]"
  build_fuzzer
  targets=${targets:-$(run_fuzzer --list)}
  for target in $targets; do
    fuzz "$target" "$fuzz_root/corpus-$target" "-max_total_time=$seconds" -print_final_stats=1 "$@"
  done
}
