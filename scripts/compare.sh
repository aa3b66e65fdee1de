# shellcheck shell=bash disable=SC2154
# Tensorwire beside its peers. Sourced by ./dev, with which it shares variables.

peer_packages=(libtensorpipe-dev libucx-dev)
pyzmq=pyzmq==27.3.0
paged_peers=(nixl-cu12==1.5.2 mooncake-transfer-engine-non-cuda==0.3.13.post1)
recent_ucx_version=1.22
recent_ucx=${DEV_UCX_PREFIX:-$build_root/ucx-$recent_ucx_version}
open_mpi=${DEV_MPI_PREFIX:-$build_root/openmpi-5}
compare_command=(env "PYTHONPATH=$root/scripts" python3 -B -m compare)

# find_peer NAME PREFIX VARIABLE FILE PACKAGE: has conda-forge's package, which holds that file,
# under the prefix, unless the variable names a copy. Fails, and says why, if it is not to be had.
find_peer() {
  [[ ! -e $2/$4 ]] || return 0
  if [[ -n ${!3:-} ]]; then
    die "$3 has no $4: $2"
  elif ! have_program micromamba; then
    say "leaving out $1: install micromamba, or set $3"
    return 1
  fi
  say "installing with micromamba, into $2: $5"
  if ! micromamba create --quiet --yes --prefix "$2" --override-channels --channel conda-forge "$5"; then
    say "leaving out $1: conda-forge did not supply it"
    return 1
  fi
}

find_open_mpi() {
  in_turn open-mpi find_peer "Open MPI" "$open_mpi" DEV_MPI_PREFIX lib/libmpi.so openmpi=5
}

prepare_all_reduce_contestants() {
  ninja -C "$release" perf/compare/compare-all-reduce-tensorwire
  if find_open_mpi; then
    configure_release "-Dcompare-mpi=$open_mpi"
    ninja -C "$release" perf/compare/compare-all-reduce-mpi
    compare_command+=(--mpi "$open_mpi")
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

prepare_job_contestants() {
  local peers=$build_root/${paged_peers[0]}
  if ! need_torch; then
    say "leaving out the jobs in Python: install micromamba, or set DEV_TORCH_PREFIX"
    return 0
  fi
  prepare_python_contestants
  need_models_environment
  [[ -d $peers/mooncake ]] || install_beside "$torch_python" "$peers" "${paged_peers[@]}"
  compare_command+=(--jobs "$models_environment/bin/python")
  compare_command+=(--jobs-path "$python_package:$build_root/$pyzmq:$peers")
}

# prepare_torch_contestants ROWS
prepare_torch_contestants() {
  local python=$torch_python
  if ! need_torch; then
    say "leaving out the rpc- and c10d rows: install micromamba, or set DEV_TORCH_PREFIX"
    return 0
  fi
  build_torch_backend
  if [[ $1 == *ddp-step* ]]; then
    need_models_environment
    python=$models_environment/bin/python
  fi
  compare_command+=(--torch "$python" --torch-path "$torch_backend")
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
  if find_peer "UCX $recent_ucx_version" "$recent_ucx" DEV_UCX_PREFIX lib/libucp.so.0 \
    "ucx=$recent_ucx_version"; then
    compare_command+=(--ucx-prefix "$recent_ucx")
  fi
  if [[ $rows == *python-* ]]; then
    prepare_python_contestants
  fi
  if grep -qE '^(rpc-|c10d)' <<<"$rows"; then
    prepare_torch_contestants "$rows"
  fi
  if grep -qE '^(paged|server|ray|broadcast|lanes|lanestls)-' <<<"$rows"; then
    prepare_job_contestants
  fi
  if grep -q ^allreduce- <<<"$rows"; then
    prepare_all_reduce_contestants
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
