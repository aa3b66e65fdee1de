# shellcheck shell=bash disable=SC2154
# Builds the wheel that installs anywhere. Sourced by ./dev, with which it shares variables.

wheel_tools=$build_root/wheel-tools
wheel_glibc=2.28
# The compiler and its C library set how old a Linux will do, and the Python how old a Python.
wheel_packages=("gxx_linux-64=13" "sysroot_linux-64=$wheel_glibc" python=3.12 pip patchelf pkg-config
  ninja cli11 nlohmann_json fmt=11.0 libsodium libuv openssl rdma-core)

install_wheel_tools() {
  [[ $(cat "$wheel_tools/requirements" 2>/dev/null) != "${wheel_packages[*]}" ]] || return 0
  have_program micromamba || die "this needs micromamba, to fetch a compiler from conda-forge"
  say "installing with micromamba, into $wheel_tools: ${wheel_packages[*]}"
  micromamba create --quiet --yes --prefix "$wheel_tools" --override-channels \
    --channel conda-forge "${wheel_packages[@]}"
  PIP_ROOT_USER_ACTION=ignore "$wheel_tools/bin/python" -m pip install --quiet \
    auditwheel meson-python nanobind==3.1.0 wheel
  echo "${wheel_packages[*]}" >"$wheel_tools/requirements"
}

command_wheel() {
  local folder=${1:-$build_root/wheel} work=$build_root/wheel-build option settings=()
  [[ $(uname -m) == x86_64 ]] || die "the wheel is built only on x86-64"
  need_cuda_headers
  in_turn wheel-tools install_wheel_tools
  for option in -Dpython=manylinux -Dopenssl=enabled -Dverbs=enabled -Dcuda=enabled \
    "-Dcuda-headers=$(cuda_include_folder)" $(if_brief "-Doptimization=0 -Dunity_size=$one_unit"); do
    settings+=("--config-settings=setup-args=$option")
  done
  rm -rf "$work/raw"
  (
    export PATH=$wheel_tools/bin:$PATH CXX=x86_64-conda-linux-gnu-g++
    export PKG_CONFIG_LIBDIR=$wheel_tools/lib/pkgconfig:$wheel_tools/share/pkgconfig
    export CXXFLAGS="-isystem $wheel_tools/include" LDFLAGS="-static-libstdc++ -static-libgcc"
    python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$work/raw" \
      "--config-settings=build-dir=$work/meson$(if_brief -brief)" "${settings[@]}" "$root"
    python -m wheel tags --remove --python-tag cp312 --abi-tag abi3 "$work"/raw/*.whl
    LD_LIBRARY_PATH=$wheel_tools/lib auditwheel repair --only-plat --strip \
      --plat "manylinux_${wheel_glibc/./_}_x86_64" --wheel-dir "$folder" "$work"/raw/*.whl
  )
}

# The package's own tests, on that wheel.
suite_wheel() {
  local folder=$build_root/wheel-test
  need_torch || die "this needs PyTorch: install micromamba, or set DEV_TORCH_PREFIX"
  rm -rf "$folder"
  command_wheel "$folder"
  install_beside "$torch_python" "$folder/installed" "$folder"/*.whl
  count_pytest env "PYTHONPATH=$folder/installed" "$torch_python" -m pytest "$root/tests/python" \
    --ignore "$root/tests/python/test_install.py" --ignore "$root/tests/python/test_standin_gpu.py" "$@"
}
