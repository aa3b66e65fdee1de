# shellcheck shell=bash disable=SC2034,SC2154
# Finds PyTorch, and builds and tests its backends. Sourced by ./dev, with which it shares
# variables.

# An environment with PyTorch, NumPy, pip, pytest and tqdm.
torch_prefix=${DEV_TORCH_PREFIX:-$build_root/torch}
torch_python=$torch_prefix/bin/python
# What else its Python needs, since DEV_TORCH_PREFIX is not ours to change.
torch_extras=$build_root/torch-extras
torch_backend=$build_root/torch-backend

# Fails, with no message, if there is neither an environment nor micromamba to make one.
need_torch() {
  [[ -n ${DEV_TORCH_PREFIX:-} ]] || in_turn torch install_torch
}

install_torch() {
  local wanted=(python=3.13 pytorch-cpu=2.14 numpy pip pytest tqdm)
  [[ $(cat "$torch_prefix/requirements" 2>/dev/null) != "${wanted[*]}" ]] || return 0
  have_program micromamba || return 1
  say "installing with micromamba, into $torch_prefix: ${wanted[*]}"
  micromamba create --quiet --yes --prefix "$torch_prefix" --override-channels \
    --channel conda-forge "${wanted[@]}" || die "could not install PyTorch"
  echo "${wanted[*]}" >"$torch_prefix/requirements"
}

# PyTorch's Python, with what the real jobs of the examples and the benchmarks need.
models_environment=$build_root/models
need_models_environment() {
  inherit=1 interpreter=$torch_python need_environment "$models_environment" \
    transformers==5.27.1 ray==2.61.0
}

# install_beside PYTHON FOLDER ARG...: makes FOLDER a PYTHONPATH that holds just these.
install_beside() {
  rm -rf "$2"
  PIP_ROOT_USER_ACTION=ignore "$1" -m pip install --quiet --disable-pip-version-check --no-deps \
    --target "$2" "${@:3}"
}

# Installs the backend as a user would, but for keeping its build with the others.
build_torch_backend() {
  local settings=$build_root/setuptools.cfg
  need_torch || die "this needs PyTorch: install micromamba, or set DEV_TORCH_PREFIX"
  need_build_tools
  say "building integrations/torch, which takes a minute or two at first"
  printf '[build]\nbuild_base=%s\n[egg_info]\negg_base=%s\n' "$build_root/setuptools" \
    "$build_root" >"$settings"
  if_brief $'[build_ext]\nunity_size='"$one_unit" >>"$settings"
  rm -rf "$build_root"/setuptools/lib.*
  CXXFLAGS="${CXXFLAGS:-} $(if_brief -O0)" DIST_EXTRA_CONFIG=$settings \
    install_beside "$torch_python" "$torch_backend" \
    --no-build-isolation "$root/integrations/torch"
}

suite_torch() {
  build_torch_backend
  need_host_tools
  install_beside "$torch_python" "$torch_extras" execnet==2.1.2 expecttest==0.3.0 \
    pytest-xdist==3.9.0
  # Several at once, since many of the tests sleep.
  count_pytest env "PYTHONPATH=$torch_backend:$torch_extras:$root/tests/torch" \
    "$torch_python" -m pytest -n 4 "$root/tests/torch" "$@"
}

suite_torch-rdma() {
  local echo=(env "PYTHONPATH=$torch_backend" "$torch_python" "$root/tests/torch/echo_over_verbs.py")
  build_torch_backend
  find_rdma
  [[ $rdma_place == host ]] || echo=("$root/scripts/soft-rdma.sh" --timeout 1200 "${echo[@]}")
  if "${echo[@]}"; then
    echo "1 passed, 0 failed, 0 skipped"
  else
    echo "0 passed, 1 failed, 0 skipped"
    return 1
  fi
}
