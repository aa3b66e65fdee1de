# shellcheck shell=bash disable=SC2154
# Holds counts, which repeat where times do not, to their bounds. A budget NAME is the function
# budget_NAME. Sourced by ./dev, with which it shares variables.

profiles=$build_root/budgets
counts_within=0 counts_over=0

# check_count TITLE COUNT BOUND
check_count() {
  if [[ $2 -le $3 ]]; then
    echo "$1: $2, at most $3"
    counts_within=$((counts_within + 1))
  else
    echo "FAILED $1: $2, at most $3"
    counts_over=$((counts_over + 1))
  fi
}

# check_instructions CALLS BOUND: for one message of perf/budgets/core.cpp.
check_instructions() {
  local profile=$profiles/core-$1.callgrind messages=10000 total
  # The library's variables could take the message another way.
  (
    unset "${!TENSORWIRE_@}"
    exec timeout 120 valgrind --quiet --tool=callgrind --toggle-collect=counted \
      "--callgrind-out-file=$profile" "$release/perf/budgets/budgets-core" "$1" "$messages"
  )
  total=$(sed -n 's/^totals: //p' "$profile")
  [[ $total -gt 0 ]] || die "callgrind counted nothing in $profile"
  check_count "instructions for an 8 B tensor on shm, $1 calls" \
    $(((total + messages / 2) / messages)) "$2"
}

budget_core() {
  need_build_tools valgrind "${command_packages[@]}"
  configure_release -Dcommand=enabled
  ninja -C "$release" perf/budgets/budgets-core
  mkdir -p "$profiles"
  say "for callgrind_annotate, the profiles go to $profiles"
  # A few percent above what is reached. docs/performance.md has the targets, which are lower.
  check_instructions blocking 1150
  check_instructions posted 2950
}

command_budgets() {
  local names=("$@") name
  [[ $# -gt 0 ]] || mapfile -t names < <(names_of budget)
  for name in "${names[@]}"; do
    dispatch budget "$name"
  done
  echo "$counts_within passed, $counts_over failed, 0 skipped"
  [[ $counts_over -eq 0 ]]
}
