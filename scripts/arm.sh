# shellcheck shell=bash disable=SC2034,SC2154
# Builds for aarch64, and runs the tests under qemu-user. Sourced by ./dev, with which it shares
# variables.

arm_root=$build_root/arm
arm_triple=aarch64-linux-gnu
arm_libraries=(libsodium libuv openssl)

# describe_arm_module NAME VERSION FIELD: gives pkg-config a module whose headers are this host's.
describe_arm_module() {
  printf 'Name: %s\nDescription: %s\nVersion: %s\n%s\n' "$1" "$1" "$2" "$3" \
    >"$arm_root/libraries/lib/pkgconfig/$1.pc"
}

# The C libraries come from conda-forge, so that the host needs no second architecture.
install_arm_libraries() {
  local sources=/usr/src/googletest module
  [[ $(cat "$arm_root/requirements" 2>/dev/null) != "${arm_libraries[*]}" ]] || return 0
  have_program micromamba || die "this needs micromamba, to fetch libraries from conda-forge"
  say "installing with micromamba, into $arm_root: ${arm_libraries[*]}"
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --override-channels \
    --channel conda-forge --platform linux-aarch64 --prefix "$arm_root/libraries" "${arm_libraries[@]}"
  printf '#include <src/%s.cc>\n' gtest-all gmock-all gmock_main |
    "$arm_triple-g++" -std=c++20 -c -xc++ -I$sources/google{test,mock} -o "$arm_root/gtest.o" -
  "$arm_triple-ar" rcs "$arm_root/libraries/lib/libgtest.a" "$arm_root/gtest.o"
  for module in gtest gmock gmock_main; do
    describe_arm_module $module 1 "Libs: $arm_root/libraries/lib/libgtest.a"
  done
  describe_arm_module fmt "$(pkg-config --modversion fmt)" 'Cflags: -DFMT_HEADER_ONLY'
  echo "${arm_libraries[*]}" >"$arm_root/requirements"
}

suite_arm() {
  local libraries=$arm_root/libraries
  need_build_tools "${test_packages[@]}" "g++-$arm_triple" qemu-user
  in_turn arm install_arm_libraries
  TENSORWIRE_TEST_EMULATOR=$(command -v qemu-aarch64)
  export TENSORWIRE_TEST_EMULATOR QEMU_LD_PREFIX=/usr/$arm_triple
  cat >"$arm_root/cross.ini" <<END
[binaries]
cpp = '$arm_triple-g++'
ar = '$arm_triple-ar'
pkgconfig = 'pkg-config'
exe_wrapper = 'qemu-aarch64'
[properties]
pkg_config_libdir = '$libraries/lib/pkgconfig'
[built-in options]
cpp_link_args = ['-Wl,-rpath,$libraries/lib']
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
  unity_size=$one_unit configure "$arm_root/build" "--cross-file=$arm_root/cross.ini" \
    -Dbuildtype=plain -Doptimization=1 -Dcommand=disabled -Dexamples=disabled -Dtests=enabled
  # qemu-user has no process_vm_readv, and its own memory counts as the program's.
  LEFT_OUT='*_cma_*:*Footprint.*' \
    run_meson_tests "$arm_root/build" "${quick_tests[@]}" --timeout-multiplier 10 "$@"
}
