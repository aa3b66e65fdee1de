# shellcheck shell=bash disable=SC2034,SC2154
# Builds and tests the Python package. Sourced by ./dev, with which it shares variables.

# The virtual environment that the module is built for and tested in.
python_environment=$build_root/python
python_module=(-Dpython=module "-Dpython-program=$python_environment/bin/python")
# The PYTHONPATH that holds the package, after build_python.
python_package=$release/python

# Meson 1.0 needs distutils, which only setuptools still has.
python_module_tools=(nanobind==3.1.0 setuptools)

# For PyTorch's Python if there is one, so that the tests can use both.
need_python_module_tools() {
  local interpreter='' wanted=("${python_module_tools[@]}")
  if need_torch; then
    interpreter=$torch_python
  else
    need python3 python3-dev
    wanted+=('numpy>=2.2,<2.5' tqdm==4.70.2 "$(grep '^pytest==' "$root/scripts/requirements.txt")")
  fi
  need_environment "$python_environment" "${wanted[@]}"
}

# build_python [TARGET...]: the package, on the optimised build's library, and these.
build_python() {
  need_all_parts
  need_python_module_tools
  configure_release "${all_parts[@]}" "${python_module[@]}"
  ninja -C "$release" python-package "$@"
}

# The package for the Python of the machine that a bundle is to run on.
bundled_python=$build_root/bundled-python
build_bundled_python() {
  [[ -n ${DEV_BUNDLE_PYTHON:-} ]] || need python3-dev
  interpreter=${DEV_BUNDLE_PYTHON:-} need_environment "$bundled_python/environment" \
    "${python_module_tools[@]}"
  configure "$bundled_python/build" -Dbuildtype=release -Dcommand=disabled -Dexamples=disabled \
    -Dtests=disabled -Dpython=module "-Dpython-program=$bundled_python/environment/bin/python"
  ninja -C "$bundled_python/build" python-package
}

suite_python() {
  local python=$python_environment/bin/python extras=$build_root/prometheus-client==0.23.1
  need binutils ccache git python3-dev
  need_python_tools
  build_python tests/cuda/standin/libcuda.so.1
  if need_torch; then
    python=$torch_python
  fi
  [[ -d $extras ]] || install_beside "$python" "$extras" "${extras##*/}"
  count_pytest env "PYTHONPATH=$python_package:$extras" "TENSORWIRE_BUILD=$release" \
    "TENSORWIRE_INSTALLER=$tools/bin/python" "$python" -m pytest "$root/tests/python" "$@"
}

# The examples on a real model, and real Ray.
suite_jobs() {
  need_torch || die "this needs PyTorch: install micromamba, or set DEV_TORCH_PREFIX"
  build_python
  need_models_environment
  need_host_tools
  count_pytest env "PYTHONPATH=$python_package:$root/scripts" \
    "$models_environment/bin/python" -m pytest "$root/tests/jobs" "$@"
}
