# shellcheck shell=bash disable=SC2154
# The linters: NAME is the function linter_NAME, and runs in the checkout's root.
# Sourced by ./dev, with which it shares variables.

# project_files PATHSPEC...: tracked and new files, each ended by NUL.
project_files() {
  local file
  git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -rd '' file; do
    [[ ! -f $file ]] || printf '%s\0' "$file"
  done
}

cpp_files() {
  project_files '*.cpp' '*.h'
}

formatted_files() {
  cpp_files
  project_files '*.cu'
}

linter_clang-format() {
  need clang-format
  formatted_files | xargs -0r clang-format --dry-run --Werror
}

linter_clang-tidy() {
  need_all_parts
  need clang-tidy "${peer_packages[@]}"
  need_python_module_tools
  need_torch || die "clang-tidy needs PyTorch's headers: install micromamba, or set DEV_TORCH_PREFIX"
  find_open_mpi || die "clang-tidy needs the headers of Open MPI"
  # Never built. It lists each source's flags.
  unity=off configure "$build_root/lint" "${all_parts[@]}" -Dcompare=enabled "${python_module[@]}" \
    "-Dtorch-python=$torch_python" "-Dcompare-mpi=$open_mpi"
  ninja -C "$build_root/lint" build.ninja
  cpp_files | xargs -0r python3 scripts/tidy.py "$build_root/lint"
}

linter_layers() {
  need python3
  cpp_files | xargs -0r python3 scripts/layers.py
}

linter_ruff() {
  need_python_tools
  local status=0
  "$tools/bin/ruff" check || status=$?
  "$tools/bin/ruff" format --check || status=$?
  return "$status"
}

linter_mypy() {
  need_python_tools
  project_files '*.py' '*.pyi' ':(exclude,glob)**/tests/**' | xargs -0r "$tools/bin/mypy"
}

linter_shellcheck() {
  need shellcheck
  project_files dev .ci/run '*.sh' | xargs -0r shellcheck --external-sources
}
