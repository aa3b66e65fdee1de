# shellcheck shell=bash disable=SC2154
# Tensorwire beside its peers. Sourced by ./dev, with which it shares variables.

peer_packages=(libtensorpipe-dev libucx-dev)
pyzmq=pyzmq==27.3.0
recent_ucx_version=1.22
recent_ucx=${DEV_UCX_PREFIX:-$build_root/ucx-$recent_ucx_version}
compare_command=(env "PYTHONPATH=$root/scripts" python3 -B -m compare)

# Fails, and says why, if it is not to be had.
find_recent_ucx() {
  [[ ! -e $recent_ucx/lib/libucp.so.0 ]] || return 0
  if [[ -n ${DEV_UCX_PREFIX:-} ]]; then
    die "DEV_UCX_PREFIX has no lib/libucp.so.0: $recent_ucx"
  elif ! have_program micromamba; then
    say "leaving out UCX $recent_ucx_version: install micromamba, or set DEV_UCX_PREFIX"
    return 1
  fi
  say "installing with micromamba, into $recent_ucx: ucx $recent_ucx_version"
  if ! micromamba create --quiet --yes --prefix "$recent_ucx" --override-channels \
    --channel conda-forge "ucx=$recent_ucx_version"; then
    say "leaving out UCX $recent_ucx_version: conda-forge did not supply it"
    return 1
  fi
}

prepare_python_contestants() {
  local python=$python_environment/bin/python extras=$build_root/$pyzmq
  build_python
  if need_torch; then
    python=$torch_python
    compare_command+=(--gloo)
  else
    say "leaving out gloo: install micromamba, or set DEV_TORCH_PREFIX"
  fi
  [[ -d $extras/zmq ]] || install_beside "$python" "$extras" "$pyzmq"
  compare_command+=(--python "$python" --python-path "$python_package:$extras")
}

prepare_rpc_contestants() {
  if need_torch; then
    build_torch_backend
    compare_command+=(--torch "$torch_python" --torch-path "$torch_backend")
  else
    say "leaving out the rpc- rows: install micromamba, or set DEV_TORCH_PREFIX"
  fi
}

# prepare_comparison [ARGS]: builds and installs the contestants, and completes compare_command.
prepare_comparison() {
  local flags isolate rows
  need_build_tools "${peer_packages[@]}" ucx-utils iproute2 python3
  rows=$("${compare_command[@]}" --list "$@")
  configure_release -Dcompare=enabled
  ninja -C "$release" perf/compare/compare-{bare,tensorpipe,tensorwire,ucx}
  compare_command+=(--programs "$release/perf/compare")
  if [[ -z ${DEV_BRIEF:-} ]] && grep -qE '^(shm|tcp)-' <<<"$rows" && have_releases; then
    build_baseline
    compare_command+=(--release "$baseline")
  fi
  if find_recent_ucx; then
    compare_command+=(--ucx-prefix "$recent_ucx")
  fi
  if [[ $rows == *python-* ]]; then
    prepare_python_contestants
  fi
  if grep -q ^rpc- <<<"$rows"; then
    prepare_rpc_contestants
  fi
  # Without root, a user namespace may give the right to make a network namespace.
  for flags in -n -rn; do
    if unshare "$flags" ip link set lo up 2>/dev/null; then
      isolate=(unshare "$flags" sh -c 'ip link set lo up && exec "$@"' sh)
      compare_command=("${isolate[@]}" "${compare_command[@]}" --isolated)
      return 0
    fi
  done
  say "no network namespace is permitted: using this host's loopback, and leaving out ucx_perftest"
}

command_compare() {
  case " $* " in
    *" --help "* | *" -h "* | *" --list "* | *" --report"*) need python3 ;;
    *) prepare_comparison "$@" >&2 ;;
  esac
  exec "${compare_command[@]}" "$@"
}

suite_compare() {
  prepare_comparison
  COMPARE_COMMAND=$(printf '%s\n' "${compare_command[@]}") run_pytest tests/compare "$@"
}
