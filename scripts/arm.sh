# shellcheck shell=bash disable=SC2034,SC2154
# Builds for aarch64, and runs the tests under qemu-user. Sourced by ./dev, with which it shares
# variables.

arm_root=$build_root/arm
arm_compiler=(gxx_linux-aarch64=13 sysroot_linux-aarch64=2.28)
arm_libraries=(fmt gmock gtest libsodium libuv openssl rdma-core)

install_arm_tools() {
  local wanted="${arm_compiler[*]} ${arm_libraries[*]}"
  local create=(micromamba create --quiet --yes --override-channels --channel conda-forge)
  [[ $(cat "$arm_root/requirements" 2>/dev/null) != "$wanted" ]] || return 0
  have_program micromamba || die "this needs micromamba, to fetch a compiler from conda-forge"
  say "installing with micromamba, into $arm_root: $wanted"
  "${create[@]}" --prefix "$arm_root/compiler" "${arm_compiler[@]}"
  CONDA_OVERRIDE_GLIBC=2.28 "${create[@]}" --prefix "$arm_root/libraries" --platform linux-aarch64 \
    "${arm_libraries[@]}"
  echo "$wanted" >"$arm_root/requirements"
}

suite_arm() {
  local triple=aarch64-conda-linux-gnu libraries=$arm_root/libraries
  need_build_tools qemu-user python3
  in_turn arm install_arm_tools
  cat >"$arm_root/cross.ini" <<END
[binaries]
cpp = '$arm_root/compiler/bin/$triple-g++'
ar = '$arm_root/compiler/bin/$triple-ar'
pkgconfig = 'pkg-config'
exe_wrapper = ['qemu-aarch64', '-L', '$arm_root/compiler/$triple/sysroot']
[properties]
pkg_config_libdir = '$libraries/lib/pkgconfig'
[built-in options]
cpp_args = ['-isystem', '$libraries/include']
cpp_link_args = ['-L$libraries/lib', '-Wl,-rpath,$libraries/lib']
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
  unity_size=$one_unit configure "$arm_root/build" "--cross-file=$arm_root/cross.ini" \
    -Dbuildtype=plain -Doptimization=1 -Dcommand=disabled -Dexamples=disabled -Dtests=enabled
  run_meson_tests "$arm_root/build" "${quick_tests[@]}" "$@"
}
